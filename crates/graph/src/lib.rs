//! Statically shaped tensor graphs with reverse-mode autodiff. This crate knows no device and no model.
//!
//! ```
//! use anetrain_graph::{Activations, Builder, Data, Input, Params, reference};
//!
//! let mut params = Params::default();
//! let w = params.insert("w", &[1, 2], Data::F32(vec![3.0, 4.0]), true);
//!
//! let b = Builder::new(params.schema());
//! let y = b.input("x", &[1, 2]).linear(b.param("w"));
//! let loss = (y * y).sum();
//! b.output("loss", loss);
//! b.backward(loss, Activations::Keep);
//!
//! let run = reference::evaluate(&b.finish(), &params, &[("x", Input::Real(&[1.0, 2.0]))]);
//! assert_eq!(run.output("loss"), [121.0]);
//! assert_eq!(run.gradient(w), [22.0, 44.0]);
//! ```
#![forbid(unsafe_code)]

mod autodiff;
mod builder;
mod graph;
mod op;
mod params;
pub mod reference;
mod simplify;

pub use builder::{Activations, Builder, Rope, Tensor};
pub use graph::{Graph, Kind, Node, NodeId, Type, ValueId};
pub use op::{Binary, Op, Unary};
pub use params::{Data, Feed, Input, ParamId, ParamInfo, Params, Schema};
