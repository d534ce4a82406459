//! The flags for W8A8, the same in every command that only runs a model.

use std::path::PathBuf;

use anetrain_graph::Params;
use anetrain_train::{Calibration, Int8Report, Opened};
use clap::ValueHint;

use super::progress::View;

/// Whether, and on what, a model is calibrated for int8.
#[derive(clap::Args, Clone, Debug, Default)]
#[group(skip)]
pub struct Args {
    /// Round the layers' weights and activations to 8 bits (W8A8), where the model can bear it
    #[arg(long)]
    pub int8: bool,
    /// Data on which --int8 finds the ranges [default: --data, or a built-in text and the prompt]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath, requires = "int8")]
    pub calibration: Option<PathBuf>,
}

impl Args {
    /// `params` as the flags ask for them. `prompt`, which may be empty, joins the built-in calibration text.
    pub fn apply(
        &self,
        opened: &Opened,
        params: Params,
        prompt: &[u32],
        view: &mut View,
    ) -> anyhow::Result<(Params, Option<Int8Report>)> {
        if !self.int8 {
            return Ok((params, None));
        }
        let calibration = self.calibration.as_deref().map_or(Calibration::Prompt(prompt), Calibration::Path);
        let (params, report) = opened.quantize(params, calibration, &mut |event| view.event(&event))?;
        Ok((params, Some(report)))
    }
}
