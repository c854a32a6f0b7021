//! Makes a loader: from a connection, from a service in this process, or as a copy of another.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use shardfeed_proto::{
    MAX_BATCH_SIZE, ORDER_VERSION,
    v1::{Dataset, Feature, Part, failure},
};

use super::{Facts, Loader, Options, Shared};
use crate::{
    Batching, ClientOptions, Connection, Error, Mix, Mixing, Remote, State, Tail, Warning, Watch,
    cursor::Cursor, endpoint::Endpoint, journal::Journal, local::Service, prefetch::Prefetcher,
    transport::Transport, watch::tell,
};

const BAD_FILES_WARNED_OF: usize = 10;

/// All that it takes to have the same loader in another process. It is no stored format.
#[derive(Serialize, Deserialize)]
struct Portable {
    connection: Option<(Connection, ClientOptions)>,
    facts: Facts,
    cursor: Cursor,
}

/// With the size of an epoch. `None` if the dataset is read epoch by epoch, as one without parts is.
fn first_mix(
    dataset: &Dataset,
    mixing: &Mixing,
    shuffle: bool,
) -> Result<Option<(Mix, u64)>, String> {
    let is_asked_for = !mixing.weights.is_empty() || mixing.epoch_size.is_some();
    if !is_asked_for && (dataset.parts.is_empty() || dataset.samples() == 0) {
        return Ok(None);
    }
    if dataset.lanes > 0 {
        return Err(
            "weights and epoch_size need a dataset with indices, and this one is iterable".into()
        );
    }
    if !dataset.features().any(|feature| feature == Feature::Mix) {
        return Err("the server is too old for weights and epoch_size; upgrade it".into());
    }
    if mixing.epoch_size == Some(0) || (dataset.samples() == 0 && mixing.weights.is_empty()) {
        return Err("an epoch of a mix needs at least one sample".into());
    }
    let whole = [Part {
        name: String::new(),
        samples: dataset.samples(),
        fingerprint: dataset.fingerprint.clone(),
    }];
    Mix::new(if dataset.parts.is_empty() { &whole } else { &dataset.parts }, mixing, shuffle)
        .map(Some)
}

impl Loader {
    /// Waits until the dataset is ready. Its name may be empty if the server has only one.
    pub fn connect(
        connection: Connection,
        dataset: &str,
        options: Options,
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        Self::connect_with(
            (connection, ClientOptions::default()),
            dataset,
            (options, Mixing::default()),
            watch,
        )
    }

    /// As [`connect`](Self::connect), with further options, and with weights for the dataset's parts or
    /// a size for its epochs.
    pub fn connect_with(
        (connection, client): (Connection, ClientOptions),
        dataset: &str,
        (options, mixing): (Options, Mixing),
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        if options.queue.is_some() && connection.addresses.len() > 1 {
            return Err(Error::Invalid(
                "a queue is kept on one server, so give one address".into(),
            ));
        }
        if client.ack && options.queue.is_none() {
            return Err(Error::Invalid("ack=True is for a queue, so give queue a name".into()));
        }
        Self::open(
            Transport::Remote(Box::new(Remote::with_options(connection, client)?)),
            dataset,
            (options, mixing),
            watch,
        )
    }

    #[doc(hidden)]
    pub fn embed(
        service: Arc<dyn Service>,
        options: (Options, Mixing),
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        Self::open(Transport::Local(service), "", options, watch)
    }

    fn open(
        transport: Transport,
        dataset: &str,
        (options, mixing): (Options, Mixing),
        watch: Watch<'_>,
    ) -> Result<Self, Error> {
        if let Some(size) = options.batch_size.filter(|size| !(1..=MAX_BATCH_SIZE).contains(size)) {
            let message = format!("batch_size must be from 1 to {MAX_BATCH_SIZE}, not {size}");
            return Err(Error::Invalid(message));
        }
        let (ready, replicas) = transport.ready(dataset, watch)?;
        if options.queue.is_some() && replicas > 1 {
            let message =
                format!("a queue is kept on one server, but the address has {replicas} replicas");
            return Err(Error::Invalid(message));
        }
        let dataset = ready.dataset.unwrap_or_default();
        let batching = (dataset.lanes > 0).then_some(Batching {
            lanes: dataset.lanes,
            batch_size: options.batch_size,
            drop_last: options.tail == Tail::Drop,
        });
        if batching.is_some() && options.shuffle {
            let message =
                "an iterable dataset decides its own order, so it cannot take shuffle=True";
            return Err(Error::Invalid(message.into()));
        }
        let mix = first_mix(&dataset, &mixing, options.shuffle).map_err(Error::Invalid)?;
        let shuffle = if options.shuffle { ORDER_VERSION } else { 0 };
        let samples = dataset.samples.filter(|_| batching.is_none());
        let origin = State::at_start(dataset.fingerprint, samples, batching, shuffle, options.seed);
        let instance = ready.last_death.unwrap_or_default().instance;
        let revision =
            if let Transport::Remote(_) = transport { dataset.revision } else { String::new() };
        let facts = Facts {
            dataset: dataset.name,
            options,
            origin,
            length: dataset.samples,
            instance,
            revision,
            mix: mix.as_ref().map(|(mix, _)| mix.clone()),
            epoch_size: mixing.epoch_size,
            is_plain: mixing.epoch_size.is_none() && mixing.weights.is_empty(),
            is_native: dataset.native,
        };
        let loader = Self::new(transport, facts, Cursor::default());
        loader.cursor().mix = mix;
        // Now, and not when the run has come that far.
        for start in mixing.weights.keys() {
            loader.mix(start / loader.epoch_size().unwrap_or(1), 0)?;
        }
        loader.journal().set_last_death(ready.last_death);
        let files = dataset.files.unwrap_or_default();
        for (number, bad) in files.bad_files.into_iter().enumerate() {
            let warning = Warning::Skipped(Box::new(failure::Kind::SampleError(bad).into()));
            loader.journal().note(&warning);
            if number < BAD_FILES_WARNED_OF {
                tell(watch, Some(&warning))?;
            }
        }
        for text in files.warnings.into_iter().chain(dataset.warnings) {
            tell(watch, Some(&Warning::Other(text)))?;
        }
        let of_order =
            if loader.options().shuffle { files.shuffle_warning } else { files.order_warning };
        if !of_order.is_empty() {
            tell(watch, Some(&Warning::Other(of_order)))?;
        }
        Ok(loader)
    }

    fn new(transport: Transport, facts: Facts, cursor: Cursor) -> Self {
        let endpoint = Endpoint { transport: Arc::new(transport), journal: Journal::default() };
        let (cursor, prefetcher) = (Arc::new(Mutex::new(cursor)), Prefetcher::default());
        Self(Arc::new(Shared { endpoint, facts, cursor, prefetcher }))
    }

    /// A text from which [`unpack`](Self::unpack), of the same version, makes an independent copy.
    #[doc(hidden)]
    pub fn pack(&self) -> Result<String, Error> {
        let connection =
            self.transport().remote().map(|it| (it.connection().clone(), it.options().clone()));
        let portable =
            Portable { connection, facts: self.0.facts.clone(), cursor: self.cursor().clone() };
        serde_json::to_string(&portable).map_err(|error| Error::Other(error.to_string()))
    }

    /// An embedded loader needs a `service` like the one that it had.
    #[doc(hidden)]
    pub fn unpack(text: &str, service: Option<Arc<dyn Service>>) -> Result<Self, Error> {
        let unusable = |why: String| Error::Other(format!("cannot unpack this loader: {why}"));
        let Portable { connection, facts, cursor } =
            serde_json::from_str(text).map_err(|e| unusable(e.to_string()))?;
        let transport = match connection {
            Some((connection, client)) => {
                Transport::Remote(Box::new(Remote::with_options(connection, client)?))
            }
            None => Transport::Local(service.ok_or_else(|| unusable("it has no service".into()))?),
        };
        Ok(Self::new(transport, facts, cursor))
    }
}
