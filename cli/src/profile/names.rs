//! What the table and the flame graph call stages and frames.

use shardfeed_proto::v1::{ProfileFrame, ProfileResponse, ProfileStack, ProfileStage};
use shardfeed_sys::lines::printable;

pub fn stage(stage: ProfileStage) -> &'static str {
    match stage {
        ProfileStage::Load => "loading samples",
        ProfileStage::Collate => "collating batches",
        ProfileStage::SetEpoch => "setting the epoch",
        ProfileStage::Replay => "catching up with a lane",
        ProfileStage::ReadAhead => "reading files ahead",
        ProfileStage::DecodeBlocks => "reading and decoding blocks of files",
        ProfileStage::WaitForBlocks => "waiting for blocks of files",
        ProfileStage::DecodeImages => "decoding and resizing images",
        ProfileStage::HandOver => "taking work and handing batches over",
        ProfileStage::NotSampled => "not sampled",
        ProfileStage::Other | ProfileStage::Unspecified => "other",
    }
}

/// Outermost first.
pub fn frames<'a>(profile: &'a ProfileResponse, stack: &ProfileStack) -> Vec<&'a ProfileFrame> {
    stack.frames.iter().filter_map(|&number| profile.frames.get(number as usize)).collect()
}

/// "/app/data.py:41"
pub fn place(frame: &ProfileFrame) -> String {
    format!("{}:{}", file(frame), frame.line)
}

/// "/app/data.py:41 in decode"
pub fn line(frame: &ProfileFrame) -> String {
    one_line(&format!("{} in {}", place(frame), frame.function))
}

/// "PIL/Image.py in resize"
pub fn function(frame: &ProfileFrame) -> String {
    one_line(&format!("{} in {}", file(frame), frame.function))
}

/// A library's file goes by its path from the folder that it is installed in.
fn file(frame: &ProfileFrame) -> &str {
    let installed = frame.file.rsplit_once("-packages/");
    let standard = || frame.file.rsplit_once("/lib/python3")?.1.split_once('/');
    installed.or_else(standard).filter(|_| frame.library).map_or(&frame.file, |(_, path)| path)
}

pub fn one_line(text: &str) -> String {
    printable(text).replace(char::is_whitespace, " ").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
