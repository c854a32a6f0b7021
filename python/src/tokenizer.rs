//! A Python callable as a tokeniser, as `_worker/tokenizer.py` wraps it.

use std::sync::Arc;

use nix::unistd::ForkResult;
use pyo3::prelude::*;
use shardfeed_files::{Callable, Encoded, Samples};

use crate::{
    decode::{Decoder, Held},
    source::{around_fork, describe},
};

pub struct Tokenizer(pub Py<PyAny>);

impl Tokenizer {
    /// Of a callable, or of the name of one.
    pub fn of<'py>(py: Python<'py>, given: impl IntoPyObject<'py>) -> Arc<dyn Callable> {
        let made =
            py.import("shardfeed._worker.tokenizer").and_then(|it| it.call_method1("of", (given,)));
        Self::made(made)
    }

    /// Making one runs none of the user's code.
    pub fn made(wrapper: PyResult<Bound<'_, PyAny>>) -> Arc<dyn Callable> {
        Arc::new(Self(wrapper.expect("shardfeed's own modules can be imported").unbind()))
    }

    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, String> {
        Python::attach(|py| {
            call(self.0.bind(py)).map_err(|error| match describe(py, error) {
                (class, message, _) if class == "shardfeed.DatasetError" => message,
                (class, _, traceback) => {
                    format!("loading the tokenizer raised {class}\n{traceback}")
                }
            })
        })
    }
}

impl Callable for Tokenizer {
    fn around_fork(
        &self,
        fork: &mut dyn FnMut() -> nix::Result<ForkResult>,
    ) -> nix::Result<ForkResult> {
        let result = around_fork(fork);
        if let Ok(ForkResult::Child) = result {
            let _ = self.call(|own| own.call_method0("enter_fork").map(drop));
        }
        result
    }

    fn encode(&self, samples: Samples, about_to: &dyn Fn(usize)) -> Result<Vec<Encoded>, String> {
        self.call(|own| {
            let (py, Samples { root, payload, seed }) = (own.py(), samples);
            let mut decoder = Decoder::new(own.call_method0("load")?.extract()?, false);
            let samples = decoder.decode(py, &Held::of_parts(py, root, payload)?)?;
            let encode = |(offset, sample): (usize, PyResult<_>)| {
                about_to(offset);
                Ok(match own.call_method1("encode", (sample?,)) {
                    Ok(answer) if answer.is_none() => Encoded::Dropped,
                    Ok(answer) => {
                        answer.extract().map(|(ids, labels)| Encoded::Tokens { ids, labels })?
                    }
                    Err(error) => Encoded::Failed(match describe(py, error) {
                        (class, message, _) if class == "shardfeed.DatasetError" => message,
                        (class, _, traceback) => {
                            format!("the tokenizer raised {class}\n{traceback}")
                        }
                    }),
                })
            };
            let states = own.call_method1("seed", (seed,))?;
            let answers = samples.try_iter()?.enumerate().map(encode).collect();
            own.call_method1("restore", (states,)).and(answers)
        })
    }

    fn watch(&self) -> Result<(), String> {
        self.call(|own| own.call_method0("watch").map(drop))
    }

    fn identify(&self) -> Result<String, String> {
        self.call(|own| own.call_method0("identify")?.extract())
    }
}
