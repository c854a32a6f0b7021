use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shardfeed");
    let public = ["shardfeed/v1/service.proto", "shardfeed/v1/batch.proto"];
    let private = "shardfeed/worker/v1/channel.proto";

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("public.bin"), protox::compile(public, ["."])?.encode_to_vec())?;

    tonic_prost_build::configure()
        .bytes(".shardfeed.v1.Batch.data")
        .bytes(".shardfeed.worker.v1.Checkpoint.state")
        .bytes(".shardfeed.v1.LanePosition.state")
        .bytes(".shardfeed.worker.v1.Keys.pickled")
        .bytes(".shardfeed.v1.ReadResponse.chunk")
        .boxed(".shardfeed.v1.Batch.bookmark")
        .boxed(".shardfeed.v1.ReadResponse.kind.failure")
        .boxed(".shardfeed.v1.ReadResponse.kind.death")
        .boxed(".shardfeed.v1.ReadResponse.kind.skipped")
        .compile_fds(protox::compile(public.into_iter().chain([private]), ["."])?)?;
    Ok(())
}
