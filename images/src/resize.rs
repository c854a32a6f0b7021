//! Bilinear resizing with antialiasing, as in Pillow.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions,
    images::{TypedImage, TypedImageRef},
    pixels::U8x4,
};

use crate::{crop::Plan, pixels::Pixels, simd::Simd};

pub struct Resizer {
    inner: fast_image_resize::Resizer,
    resized: Pixels,
}

impl Resizer {
    pub fn new(simd: Simd) -> Self {
        Self { inner: simd.resizer(), resized: Pixels::default() }
    }

    pub fn resize<'a>(&'a mut self, source: &'a Pixels, plan: &Plan) -> &'a Pixels {
        let Plan { start, extent, size, .. } = *plan;
        if source.size == size && extent == size.map(f64::from) {
            return source;
        }
        let [width, height] = source.size;
        let from = TypedImageRef::<U8x4>::from_buffer(width, height, source.all().as_flattened());
        let buffer = self.resized.reshape(size).as_flattened_mut();
        let mut into = TypedImage::from_buffer(size[0], size[1], buffer).expect("it has that size");
        let options = ResizeOptions::new()
            .resize_alg(ResizeAlg::Convolution(FilterType::Bilinear))
            .use_alpha(false)
            .crop(start[0], start[1], extent[0], extent[1]);
        let done = self.inner.resize_typed(&from.expect("it has that size"), &mut into, &options);
        done.expect("the plan lies within the region");
        &self.resized
    }
}
