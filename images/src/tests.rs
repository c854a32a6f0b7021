use jpeg_encoder::{ColorType, Encoder, SamplingFactor};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use shardfeed_proto::mix::mix;

use super::*;
use crate::pixels::Region;

#[derive(Clone, Debug)]
struct Written {
    size: [u16; 2],
    quality: u8,
    colour: Option<SamplingFactor>,
    interval: u16,
    /// The strength of the noise over its gradients.
    grain: u64,
    is_progressive: bool,
}

fn any_jpeg(is_progressive: impl Strategy<Value = bool>) -> impl Strategy<Value = Written> {
    use SamplingFactor::{F_1_1, F_1_2, F_2_1, F_2_2};
    let colour = select(vec![None, Some(F_1_1), Some(F_1_2), Some(F_2_1), Some(F_2_2)]);
    let parts = ([1..90u16, 1..70u16], 20..=100u8, colour, select(vec![0, 0, 1, 5]), 1..256u64);
    (parts, is_progressive).prop_map(
        |((size, quality, colour, interval, grain), is_progressive)| Written {
            size,
            quality,
            colour,
            interval,
            grain,
            is_progressive,
        },
    )
}

impl Written {
    fn bytes(&self) -> Vec<u8> {
        let (channels, kind) =
            if self.colour.is_some() { (3, ColorType::Rgb) } else { (1, ColorType::Luma) };
        let [width, height] = self.size.map(u64::from);
        let level = |n: u64| {
            let (pixel, channel) = (n / channels, n % channels);
            (pixel % width * (channel + 1) + pixel / width * (3 - channel) + mix(0, n) % self.grain)
                as u8
        };
        let (levels, mut bytes) =
            (Vec::from_iter((0..width * height * channels).map(level)), Vec::new());
        let mut encoder = Encoder::new(&mut bytes, self.quality);
        encoder.set_sampling_factor(self.colour.unwrap_or(SamplingFactor::F_1_1));
        encoder.set_restart_interval(self.interval);
        encoder.set_progressive(self.is_progressive);
        encoder.encode(&levels, self.size[0], self.size[1], kind).unwrap();
        bytes
    }
}

fn options(text: &str) -> Image {
    serde_json::from_str(text).unwrap()
}

fn tensor(simd: Simd, bytes: &[u8], options: &Image, seed: u64) -> Result<Vec<u8>> {
    let numbers: u64 = shape(bytes, options)?.iter().product();
    let mut tensor = vec![0; numbers as usize * options.dtype().size()];
    Stage::new(simd).decode(bytes, options, seed, &mut tensor).map(|()| tensor)
}

const OPTIONS: [&str; 4] = [
    "{}",
    r#"{"size": [24, 40], "crop": "random", "flip": true}"#,
    r#"{"size": 7, "resize": 9, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.1]}"#,
    r#"{"size": 100}"#,
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn our_decoder_agrees_with_the_library(written in any_jpeg(Just(false))) {
        // The two differ in the colour of the last row and column, which counts for much in a tiny image.
        prop_assume!(written.size.iter().all(|&side| side > 16));
        let difference = difference_of_decoders(&written.bytes()).unwrap();
        prop_assert!(difference < 0.75, "{difference}");
    }

    #[test]
    fn a_region_has_the_pixels_that_the_whole_image_has_there(
        written in any_jpeg(Just(false)), corners: [[prop::sample::Index; 2]; 2],
    ) {
        let (bytes, size) = (written.bytes(), written.size.map(u32::from));
        let [x, y] = [0, 1].map(|axis| corners[axis].map(|it| it.index(size[axis] as usize) as u32));
        let start = [x[0].min(x[1]), y[0].min(y[1])];
        let region = Region { start, size: [x[0].abs_diff(x[1]) + 1, y[0].abs_diff(y[1]) + 1] };
        let decode = |region| {
            let mut pixels = Pixels::default();
            jpeg::Decoder::default().decode(&bytes, region, Simd::best(), &mut pixels).unwrap();
            pixels
        };
        let (whole, mut expected) = (decode(Region::whole(size)), Pixels::default());
        expected.fill((whole.all().as_flattened(), size[0]), region, |[r, g, b, _]| [r, g, b]);
        prop_assert!(decode(region).all() == expected.all());
    }

    #[test]
    fn every_simd_path_gives_the_same_bytes_even_of_a_damaged_file(
        written in any_jpeg(any::<bool>()), text in select(&OPTIONS[..]), seed: u64, is_damaged: bool,
    ) {
        let (mut bytes, options) = (written.bytes(), options(text));
        if is_damaged {
            let place = bytes.len() - 3 - seed as usize % (bytes.len() / 8);
            bytes[place] ^= 1 << (seed >> 61);
        }
        let best = tensor(Simd::best(), &bytes, &options, seed);
        prop_assert!(best.is_ok() || is_damaged, "{best:?}");
        for simd in Simd::lesser() {
            prop_assert!(tensor(simd, &bytes, &options, seed) == best, "{simd:?}");
        }
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_truncated_whatever_the_crop(
        written in any_jpeg(any::<bool>()), cut: prop::sample::Index, seed: u64,
    ) {
        let bytes = written.bytes();
        let rest = &bytes[..3 + cut.index(bytes.len() - 3)];
        prop_assert_eq!(tensor(Simd::best(), rest, &options(OPTIONS[1]), seed), Err(Error::Truncated));
    }
}
