//! Which part of an image becomes the sample.
//!
//! The boxes and flips that a seed gives are a stored format, and the golden vectors below pin
//! version 1. So `exp` and `log` are `libm`'s, which are the same on every machine.

use shardfeed_options::{Crop, Image, Sides};
use shardfeed_proto::mix::mix;

use crate::pixels::Region;

/// After so many boxes that do not fit, the crop is a central one.
const ATTEMPTS: usize = 10;

/// Each pair is for the horizontal axis, and then the vertical.
#[derive(Debug)]
pub struct Plan {
    /// All that the result depends on.
    pub region: Region,
    /// The part of the region that is resized, which may start and end within a pixel.
    pub start: [f64; 2],
    pub extent: [f64; 2],
    pub size: [u32; 2],
    pub flips: bool,
}

struct Draws(u64, u64);

impl Draws {
    /// From 0 to below 1.
    fn share(&mut self) -> f64 {
        self.1 += 1;
        (mix(self.0, self.1) >> 11) as f64 / (1u64 << 53) as f64
    }

    fn between(&mut self, [least, most]: [f64; 2]) -> f64 {
        least + self.share() * (most - least)
    }

    fn up_to(&mut self, most: u32) -> u32 {
        (self.share() * (f64::from(most) + 1.0)) as u32
    }
}

impl Plan {
    pub fn new(image: [u32; 2], options: &Image, seed: u64) -> Self {
        let mut draws = Draws(seed, 0);
        let flips = draws.share() < 0.5 && options.flip;
        let size = options.size.map_or(image, Sides::dimensions);
        let of = |region: Region| Self {
            region,
            start: [0.0; 2],
            extent: region.size.map(f64::from),
            size,
            flips,
        };
        match (options.crop, options.size) {
            (Crop::Random, _) => of(random_box(image, options, &mut draws)),
            (Crop::Center, Some(sides)) => {
                let resized = resized(image, options.resize.unwrap_or(sides));
                let [x, y] = [0, 1].map(|it| central(image[it], resized[it], size[it]));
                let region = Region { start: [x.0, y.0], size: [x.1, y.1] };
                Self { start: [x.2, y.2], extent: [x.3, y.3], ..of(region) }
            }
            _ => of(Region::whole(image)),
        }
    }
}

/// As torchvision's `RandomResizedCrop` draws it.
fn random_box(image: [u32; 2], options: &Image, draws: &mut Draws) -> Region {
    let ([width, height], ratios) = (image.map(f64::from), options.ratio());
    let rounded = |sides: [f64; 2]| sides.map(|side| side.round_ties_even() as u32);
    for _ in 0..ATTEMPTS {
        let area = width * height * draws.between(options.scale());
        let ratio = libm::exp(draws.between(ratios.map(libm::log)));
        let size = rounded([(area * ratio).sqrt(), (area / ratio).sqrt()]);
        if (1..=image[0]).contains(&size[0]) && (1..=image[1]).contains(&size[1]) {
            return Region { start: [0, 1].map(|it| draws.up_to(image[it] - size[it])), size };
        }
    }
    let size = rounded([width.min(height * ratios[1]), height.min(width / ratios[0])]);
    let size = size.map(|side| side.max(1));
    Region { start: [0, 1].map(|it| (image[it] - size[it]) / 2), size }
}

/// As torchvision's `Resize`, where one number is for the shorter side.
fn resized(image: [u32; 2], sides: Sides) -> [f64; 2] {
    let shorter = u64::from(image[0].min(image[1]));
    match sides {
        Sides::One(side) => image.map(|own| (u64::from(side) * u64::from(own) / shorter) as f64),
        Sides::Two(_) => sides.dimensions().map(f64::from),
    }
}

/// Along one axis: the first pixel and the number of pixels that the middle of the resized image
/// depends on, and where among those it starts and how long it is.
fn central(side: u32, resized: f64, size: u32) -> (u32, u32, f64, f64) {
    let (side, size) = (f64::from(side), f64::from(size));
    let (scale, margin) = (side / resized, ((resized - size) / 2.0).round_ties_even());
    let (start, end, reach) = (margin * scale, ((margin + size) * scale).min(side), scale.max(1.0));
    let (first, last) = ((start - reach).floor().max(0.0), (end + reach).ceil().min(side));
    // Rounding must not take it past the last pixel.
    let extent = (end - start).min((last - start).next_down());
    (first as u32, (last - first) as u32, start - first, extent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_unchanged() {
        let all = [
            r#"{"size": 224, "crop": "random", "flip": true}"#,
            r#"{"size": 8, "crop": "random", "scale": [0.5, 0.6], "ratio": [1, 2]}"#,
            r#"{"size": 224, "resize": 256, "flip": true}"#,
        ];
        let mut lines = Vec::new();
        for text in all {
            lines.push(text.to_owned());
            for (image, seed) in
                [[500, 375], [500, 375], [333, 500], [9, 2000], [1, 1]].iter().zip(0..)
            {
                let plan = Plan::new(*image, &serde_json::from_str(text).unwrap(), seed);
                let Plan { region: Region { start, size }, extent, flips, .. } = plan;
                let within = format!("{:.3?} + {extent:.3?}", plan.start);
                lines.push(format!("  {image:?}: {start:?} + {size:?}, {within}, flips: {flips}"));
            }
        }
        insta::assert_snapshot!(lines.join("\n"));
    }
}
