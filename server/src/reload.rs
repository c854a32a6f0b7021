//! Changes which datasets a running server has.

use crate::{
    config::DatasetConfig,
    dataset::Role,
    engine::{Engine, State},
    ids::DatasetId,
};

/// Returns the datasets whose pools are to be started. One that is ready goes on serving until its
/// successor is, which [`Engine::set_condition`] sees to.
pub fn apply(engine: &Engine, wanted: Vec<DatasetConfig>) -> Vec<DatasetId> {
    let started = engine.with(|state, now| {
        // A server that is ready stays so, whatever becomes of a new dataset.
        let is_awaited = !state.is_ready();
        for id in state.live().collect::<Vec<_>>() {
            retire_if_unwanted(state, id, &wanted);
        }
        let mut started = Vec::new();
        for config in wanted {
            let same_name = |id: &DatasetId| state.datasets[id.0].config.name == config.name;
            let known: Vec<_> = state.live().filter(same_name).collect();
            let is_same = |id: &&DatasetId| state.datasets[id.0].config.builds_the_same(&config);
            if let Some(id) = known.iter().find(is_same) {
                state.datasets[id.0].set_required(config.required);
                if known.len() == 1 {
                    state.datasets[id.0].role = Role::Served;
                }
                continue;
            }
            tracing::info!("building {:?}, which is new or has changed", config.name);
            let role = if known.is_empty() { Role::Served } else { Role::Successor };
            let id = state.add_dataset(config, role, now);
            state.datasets[id.0].is_awaited &= is_awaited;
            started.push(id);
        }
        started
    });
    engine.stopping.send_modify(|_| ());
    started
}

fn retire_if_unwanted(state: &mut State, id: DatasetId, wanted: &[DatasetConfig]) {
    let dataset = &state.datasets[id.0];
    let Some(config) = wanted.iter().find(|config| config.name == dataset.config.name) else {
        tracing::info!("{:?} is no longer served", dataset.config.name);
        return state.retire(id);
    };
    let serves = dataset.role == Role::Served && dataset.build().is_some();
    if !serves && !dataset.config.builds_the_same(config) {
        state.retire(id);
    }
}
