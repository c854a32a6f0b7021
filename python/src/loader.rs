//! The client's loader, for `shardfeed.Loader` to wrap.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use prost::Message;
use pyo3::{exceptions::PyStopIteration, prelude::*};
use shardfeed_client::{
    self as client, ClientOptions, Connection, Error, Mixing, Offer, Options, Ranks, Receipt,
    State, Tls, Token, Watch, Weights,
    local::{SLICE, Upcoming},
};
use shardfeed_proto::v1::PassSettings;

use crate::{
    decode::{Decoder, Held, Measured},
    errors::{Watcher, blocking, deaths, failures},
    service::{Service, Workers, workers},
};

#[pyclass(frozen, module = "shardfeed._native")]
pub struct Loader(pub client::Loader);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct ConnectionArguments {
    addresses: Vec<String>,
    reconnect_timeout: f64,
    token: Option<String>,
    token_file: Option<PathBuf>,
    tls_ca: Option<PathBuf>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    tls_server_name: Option<String>,
    job: String,
    ack: bool,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct OptionArguments {
    batch_size: Option<u64>,
    shuffle: bool,
    seed: u64,
    tail: String,
    in_order: bool,
    max_skipped: u64,
    queue: Option<String>,
    weights: BTreeMap<u64, Weights>,
    epoch_size: Option<u64>,
}

impl From<ConnectionArguments> for (Connection, ClientOptions) {
    fn from(given: ConnectionArguments) -> Self {
        let identity = given.tls_cert.zip(given.tls_key);
        let mut options = ClientOptions::default();
        (options.job, options.ack) = (given.job, given.ack);
        options.tls_server_name = given.tls_server_name;
        let connection = Connection {
            addresses: given.addresses,
            reconnect_timeout: Duration::try_from_secs_f64(given.reconnect_timeout)
                .unwrap_or(Duration::MAX),
            token: given.token.map(Token::text).or(given.token_file.map(Token::file)),
            tls: given.tls_ca.map(|ca| Tls { ca, identity }),
        };
        (connection, options)
    }
}

impl TryFrom<OptionArguments> for (Options, Mixing) {
    type Error = Error;

    fn try_from(given: OptionArguments) -> Result<Self, Error> {
        let OptionArguments { batch_size, shuffle, seed, in_order, max_skipped, queue, .. } = given;
        let (tail, weights, epoch_size) = (given.tail.parse()?, given.weights, given.epoch_size);
        let options = Options { batch_size, shuffle, seed, tail, in_order, max_skipped, queue };
        Ok((options, Mixing { weights, epoch_size }))
    }
}

#[pymethods]
impl Loader {
    #[staticmethod]
    fn connect(
        py: Python<'_>,
        connection: ConnectionArguments,
        dataset: &str,
        options: OptionArguments,
    ) -> PyResult<Self> {
        blocking(py, |watch| {
            client::Loader::connect_with(connection.into(), dataset, options.try_into()?, watch)
        })
        .map(Self)
    }

    #[staticmethod]
    fn embed(py: Python<'_>, service: &Service, options: OptionArguments) -> PyResult<Self> {
        blocking(py, |watch| client::Loader::embed(service.0.clone(), options.try_into()?, watch))
            .map(Self)
    }

    fn pack(&self, py: Python<'_>) -> PyResult<String> {
        blocking(py, |_| self.0.pack())
    }

    #[staticmethod]
    fn unpack(py: Python<'_>, text: &str, service: Option<&Service>) -> PyResult<Self> {
        let service = service.map(|service| service.0.clone() as _);
        blocking(py, |_| client::Loader::unpack(text, service)).map(Self)
    }

    fn dataset(&self) -> &str {
        self.0.dataset()
    }

    fn fingerprint(&self) -> &str {
        self.0.fingerprint()
    }

    fn note_wait(&self, seconds: f64) {
        self.0.note_wait(Duration::from_secs_f64(seconds));
    }

    fn set_job(&self, name: String) {
        self.0.set_job(name);
    }

    fn lanes(&self) -> Option<u32> {
        self.0.lanes()
    }

    fn passes(
        &self,
        py: Python<'_>,
        rank: u32,
        world_size: u32,
    ) -> PyResult<BTreeMap<String, f64>> {
        blocking(py, |_| self.0.passes(Ranks::new(rank, world_size)?))
    }

    fn samples(&self) -> Option<u64> {
        self.0.samples()
    }

    fn steps(&self, py: Python<'_>, rank: u32, world_size: u32) -> PyResult<Option<u64>> {
        blocking(py, |_| self.0.steps(Ranks::new(rank, world_size)?))
    }

    fn start(
        &self,
        py: Python<'_>,
        ranks: (u32, u32),
        output: String,
        prefetch: Option<bool>,
    ) -> PyResult<Pass> {
        let start =
            |watch: Watch<'_>| self.0.pass_with(Ranks::new(ranks.0, ranks.1)?, prefetch, watch);
        let pass = blocking(py, start)?;
        Ok(Pass {
            pass: pass.into(),
            decoder: Decoder::new(output, self.0.is_embedded()),
            offered: None,
        })
    }

    fn locate<'py>(
        &self,
        py: Python<'py>,
        step: u64,
        epoch: Option<u64>,
        rank: u32,
        world_size: u32,
    ) -> PyResult<Bound<'py, PyAny>> {
        let batch =
            blocking(py, |watch| self.0.locate(step, epoch, Ranks::new(rank, world_size)?, watch))?;
        Decoder::new("numpy".into(), self.0.is_embedded()).decode(py, &Held::new(py, batch)?)
    }

    fn set_epoch(&self, epoch: u64, step: Option<u64>) {
        self.0.set_epoch(epoch, step);
    }

    fn state(&self, py: Python<'_>, rank: u32, world_size: u32) -> PyResult<String> {
        blocking(py, |_| Ok(self.0.state(Ranks::new(rank, world_size)?)?.to_json()))
    }

    fn load_state(&self, py: Python<'_>, json: &str) -> PyResult<()> {
        blocking(py, |_| self.0.load_state(&State::from_json(json)?))
    }

    fn workers(&self, py: Python<'_>) -> PyResult<Workers> {
        blocking(py, |watch| self.0.workers(watch)).map(workers)
    }

    fn failures(&self, py: Python<'_>) -> PyResult<Vec<PyErr>> {
        blocking(py, |watch| self.0.failures(watch)).map(|survived| deaths(py, survived))
    }

    fn skipped(&self, py: Python<'_>) -> Vec<PyErr> {
        failures(py, self.0.skipped())
    }

    fn close(&self, py: Python<'_>, is_clean: bool) {
        py.detach(|| if is_clean { self.0.close() } else { self.0.abandon() });
    }
}

#[pyclass(module = "shardfeed._native")]
pub struct Pass {
    /// Python's borrow check gives exclusive access, so this is never locked.
    pass: std::sync::Mutex<client::Pass>,
    decoder: Decoder,
    /// It stays here until it is handed over. A queue would not send it again.
    offered: Option<(Held, Receipt)>,
}

impl Pass {
    fn pass(&mut self) -> &mut client::Pass {
        self.pass.get_mut().expect("it is never locked")
    }

    fn peek(&mut self, py: Python<'_>) -> PyResult<Option<Upcoming>> {
        if self.offered.is_some() {
            return Ok(Some(Upcoming::Batch));
        }
        let pass = self.pass();
        let next = blocking(py, |watch| pass.peek(SLICE, watch))?;
        py.check_signals()?;
        Ok((next != Upcoming::Unknown).then_some(next))
    }
}

/// An exception that leaves a `for` loop drops its iterator, and is still set then. A later `close`,
/// after the exception has been handled, could not know that the last batch was not finished.
impl Drop for Pass {
    fn drop(&mut self) {
        if Python::try_attach(PyErr::occurred) == Some(true) {
            self.pass().give_back();
        }
    }
}

/// A warning, if what two ranks have announced does not go together.
#[pyfunction]
pub fn disagreement(own: &[u8], other: &[u8]) -> Option<String> {
    PassSettings::decode(own).ok()?.disagreement(&PassSettings::decode(other).ok()?)
}

/// A batch of this pass, with a warning for each field that has lost its type.
pub fn decode<'py>(
    py: Python<'py>,
    decoder: &mut Decoder,
    batch: &Held,
    pass: &client::Pass,
) -> PyResult<Bound<'py, PyAny>> {
    let value = decoder.decode(py, batch)?;
    for text in decoder.warnings() {
        Watcher::new(None).at_once(py, |watch| pass.warn_once(text, watch))?;
    }
    Ok(value)
}

#[pymethods]
impl Pass {
    fn epoch(&mut self) -> u64 {
        self.pass().epoch()
    }

    fn steps(&mut self) -> Option<u64> {
        self.pass().steps()
    }

    /// Has servers compare it with the other ranks' passes, and returns what to compare.
    fn announce(&mut self, number: u64) -> Vec<u8> {
        self.pass().announce(number).unwrap_or_default().encode_to_vec()
    }

    /// Whether a batch comes next. `None` if a short wait has not told.
    fn has_batch(&mut self, py: Python<'_>) -> PyResult<Option<bool>> {
        Ok(self.peek(py)?.map(|next| next == Upcoming::Batch))
    }

    /// Whether its end comes next, in the same way.
    fn is_over(&mut self, py: Python<'_>) -> PyResult<Option<bool>> {
        Ok(self.peek(py)?.map(|next| next == Upcoming::End))
    }

    /// The next batch. It comes again until it is accepted.
    fn offer<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.offered.is_none() {
            let pass = self.pass();
            let offer = blocking(py, |watch| pass.offer(watch))?;
            let Offer { batch, receipt } = offer.ok_or_else(|| PyStopIteration::new_err(()))?;
            self.offered = Some((Held::new(py, batch)?, receipt));
        }
        let (batch, _) = self.offered.as_ref().expect("it was just set");
        decode(py, &mut self.decoder, batch, self.pass.get_mut().expect("it is never locked"))
    }

    /// Of the batch that has been offered.
    fn measure(&self, floor: f64) -> Measured {
        self.offered.as_ref().map(|(batch, _)| batch.measure(floor)).unwrap_or_default()
    }

    /// No method, since Python runs signal handlers after a call but not after an assignment. One
    /// that raised between this and the `return` would lose the batch.
    #[setter]
    fn set_accepted(&mut self, accepted: bool) {
        if let Some((_, receipt)) = self.offered.take_if(|_| accepted) {
            self.pass().accept(receipt);
        }
    }
}
