//! The binary, run as a user runs it.

mod cache;
mod cli;
mod common;
mod data;
mod generate;
mod devices;
mod mil;
mod report;
