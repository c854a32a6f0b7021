//! Arrow's `fixed_shape_tensor`: a flat list, whose field states the shape.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, FixedSizeListArray, cast::AsArray};
use arrow_schema::{DataType, Field};
use serde::Deserialize;

use crate::{error::Result, limits};

#[derive(Deserialize)]
struct Metadata {
    shape: Vec<i32>,
    permutation: Option<Vec<usize>>,
}

fn metadata(field: &Field) -> Option<Metadata> {
    field.extension_type_name().filter(|&name| name == "arrow.fixed_shape_tensor")?;
    serde_json::from_str(field.extension_type_metadata()?).ok()
}

/// If it has several dimensions, which fit its length.
pub fn shape(field: &Field) -> Option<Vec<i32>> {
    let (&DataType::FixedSizeList(_, length), shape) = (field.data_type(), metadata(field)?.shape)
    else {
        return None;
    };
    let elements =
        shape.iter().try_fold(1_i32, |all, &size| all.checked_mul(size).filter(|_| size > 0));
    (elements == Some(length) && (2..limits::DEPTH).contains(&shape.len())).then_some(shape)
}

pub fn doubt(field: &Field) -> Option<String> {
    let order = metadata(field)?.permutation.filter(|order| !order.is_sorted())?;
    Some(format!(
        "the tensors of {:?} arrive as they are stored; permute their axes by {order:?}",
        field.name()
    ))
}

/// With a list for each dimension, if it is such a tensor.
pub fn nested(field: &Field, array: &ArrayRef) -> Result<ArrayRef> {
    let (Some(shape), Some(flat)) = (shape(field), array.as_fixed_size_list_opt()) else {
        return Ok(array.clone());
    };
    let mut items = flat.values().clone();
    for (axis, &size) in shape.iter().enumerate().rev() {
        let item = Field::new_list_field(items.data_type().clone(), true).into();
        let nulls = flat.nulls().filter(|_| axis == 0).cloned();
        items = Arc::new(FixedSizeListArray::try_new(item, size, items, nulls)?);
    }
    Ok(items)
}

/// The type of what [`nested`] gives.
pub fn nested_type(field: &Field) -> DataType {
    match (shape(field), field.data_type()) {
        (Some(shape), DataType::FixedSizeList(item, _)) => {
            shape.iter().rfold(item.data_type().clone(), |item, &size| {
                DataType::new_fixed_size_list(item, size, true)
            })
        }
        (_, own) => own.clone(),
    }
}
