//! The targets of the image stage.

use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use shardfeed_options::Image;

const OPTIONS: [&str; 4] = [
    "{}",
    r#"{"size": [9, 20], "crop": "random", "flip": true}"#,
    r#"{"size": 7, "resize": 9, "mean": [0, 0, 0], "std": [1, 1, 1]}"#,
    r#"{"size": 40, "crop": "none"}"#,
];
/// Larger images are within the limit, but take the fuzzer's time.
const MOST_PIXELS: u64 = 1 << 18;

/// Any error will do.
pub fn decode(choice: u8, seed: u8, file: &[u8]) {
    let options = serde_json::from_str(OPTIONS[usize::from(choice) % OPTIONS.len()]);
    let options: Image = options.expect("it is valid");
    if shardfeed_images::shape(file, &Image::default()).is_ok_and(|it| it[1] * it[2] <= MOST_PIXELS)
    {
        let shape = shardfeed_images::shape(file, &options).expect("its header has been read");
        let mut tensor = vec![0; shape.iter().product::<u64>() as usize * options.dtype().size()];
        let _ = shardfeed_images::decode(file, &options, seed.into(), &mut tensor);
    }
}

/// The input is an encoder's settings, and then pixels. Decoders may differ on a damaged file.
pub fn compare_decoders(input: &[u8]) {
    use SamplingFactor::{F_1_1, F_1_2, F_2_1, F_2_2};
    let [width, height, quality, choices, pixels @ ..] = input else { return };
    // They differ in the colour of the last row and column, which would count for too much.
    let [width, height] = [width, height].map(|side| 33 + u16::from(side % 64));
    let (kind, channels) =
        if choices & 4 == 0 { (ColorType::Rgb, 3) } else { (ColorType::Luma, 1) };
    let size = channels * usize::from(width * height);
    let (pixels, mut file) =
        (Vec::from_iter(pixels.iter().chain(&[0]).copied().cycle().take(size)), Vec::new());
    let mut encoder = Encoder::new(&mut file, 1 + quality % 100);
    encoder.set_sampling_factor([F_1_1, F_1_2, F_2_1, F_2_2][usize::from(choices & 3)]);
    encoder.set_restart_interval((choices >> 3 & 7).into());
    encoder.encode(&pixels, width, height, kind).expect("the settings are valid");
    let difference = shardfeed_images::difference_of_decoders(&file).expect("both decode it");
    assert!(difference < 1.5, "the decoders differ by {difference}");
}
