//! One dataset as a client has it: where its batches come from, and what has been heard of it.

use std::sync::Arc;

use shardfeed_proto::v1::{DescribeRequest, ReadRequest, Worker};

use crate::{
    Error, Warning, Watch, intake::Wanted, journal::Journal, local::Service, missing::Missing,
    read_kind::ReadKind, transport::Transport,
};

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(crate) transport: Arc<Transport>,
    pub(crate) journal: Journal,
}

impl Endpoint {
    pub fn local(service: Arc<dyn Service>, journal: Journal) -> Self {
        Self { transport: Arc::new(Transport::Local(service)), journal }
    }

    /// A read of these steps that also tells of the deaths that are news.
    pub(crate) fn wanted(&self, request: ReadRequest, kind: ReadKind, missing: Missing) -> Wanted {
        let request = ReadRequest { deaths_after: self.journal.last_death(), ..request };
        Wanted { request, kind, missing, finished: Vec::new() }
    }

    /// The workers as they are now. It also reports the deaths that are news. Unless `patient`, a
    /// server is tried only once.
    pub fn refresh(
        &self,
        dataset: &str,
        fingerprint: &str,
        patient: bool,
        watch: Watch<'_>,
    ) -> Result<Vec<Worker>, Error> {
        let deaths_after = self.journal.last_death();
        let request = DescribeRequest { dataset: dataset.into(), deaths_after, windows_of: None };
        let answer = self.transport.describe(request, fingerprint, patient, watch)?;
        for death in answer.deaths {
            self.journal.report(&Warning::Death(Box::new(death)), watch)?;
        }
        self.journal.set_last_death(answer.last_death);
        Ok(answer.dataset.unwrap_or_default().workers)
    }
}
