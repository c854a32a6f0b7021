//! What `torch.save` writes: a pickle whose tensors point into storages. Those are members of a zip
//! archive or, in the legacy format, follow the pickle.

use std::{
    collections::HashMap,
    io::{BufReader, Read, Seek},
    rc::Rc,
};

use shardfeed_proto::DType;

use super::{
    Contents, Source, choose,
    pickle::{self, Arena, Host, Item, Object, malformed},
    pickled_arrays::{self, Arrays, Numpy},
    value::{Place, Storage, Value, View},
    zip,
};
use crate::{
    error::{Result, bad},
    limits,
    outline::{Access, FormatReader, Input, Outline},
};

/// The number that a legacy file's first pickle holds.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_KEY: usize = 1 << 10;
/// Of a `TensorDataset`.
const MOST_TENSORS: usize = 32;

/// All that a file may name, and what comes of calling it.
pub enum Foreign {
    /// One of the `_rebuild_tensor` functions. The third is told the type.
    RebuildTensor {
        typed: bool,
    },
    /// A function whose first argument is the tensor itself.
    RebuildParameter,
    /// Gives a tensor attributes: it calls its first argument with its third.
    RebuildFromType,
    Dict,
    /// It makes a harmless value that is of no use to us.
    Plain,
    /// A dtype, or the class of storages of it.
    Type(DType),
    Storage(usize, DType),
    /// Protocol 2 pickles bytes as a call of this with a text.
    Encode,
    /// The class, and an object of it that has not got its tensors yet.
    TensorDataset,
    Tensors(Vec<Item>),
    Numpy(Numpy),
    Value(Value),
}

#[derive(Default)]
struct Torch {
    big_endian: bool,
    /// Where the pickle starts in the file, unless it is compressed.
    start: Option<u64>,
    /// The characters of each text that stands for bytes. A pickle can name one many times.
    lengths: HashMap<u32, u64>,
    /// Each storage's key, and the size of its elements.
    storages: Vec<(Rc<str>, u64)>,
    numbers: HashMap<Rc<str>, usize>,
}

fn storage_type(class: &str) -> Option<DType> {
    DType::from_name(match class.strip_suffix("Storage")? {
        "Double" => "float64",
        "Float" => "float32",
        "Half" => "float16",
        "BFloat16" => "bfloat16",
        "Long" => "int64",
        "Int" => "int32",
        "Short" => "int16",
        "Char" => "int8",
        "Byte" | "Untyped" => "uint8",
        "Bool" => "bool",
        "ComplexDouble" => "complex128",
        "ComplexFloat" => "complex64",
        _ => return None,
    })
}

impl Host for Torch {
    type Foreign = Foreign;

    fn global(&mut self, module: &str, name: &str) -> Result<Foreign> {
        let of_torch = matches!(module, "torch" | "torch.cuda" | "torch.storage");
        if let Some(dtype) = storage_type(name).or(DType::from_name(name)).filter(|_| of_torch) {
            return Ok(Foreign::Type(dtype));
        }
        if let Some(own) = pickled_arrays::global(module, name) {
            return Ok(Foreign::Numpy(own));
        }
        Ok(match (module, name) {
            ("_codecs", "encode") => Foreign::Encode,
            ("torch.utils.data.dataset", "TensorDataset") => Foreign::TensorDataset,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => {
                Foreign::RebuildTensor { typed: false }
            }
            ("torch._utils", "_rebuild_tensor_v3") => Foreign::RebuildTensor { typed: true },
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => {
                Foreign::RebuildParameter
            }
            ("torch._tensor", "_rebuild_from_type_v2") => Foreign::RebuildFromType,
            ("collections", "OrderedDict" | "defaultdict") => Foreign::Dict,
            ("torch", "Size" | "device" | "Tensor")
            | ("torch.nn.parameter", "Parameter")
            | ("collections", "Counter")
            | ("argparse", "Namespace")
            | ("datetime", "date" | "datetime" | "time" | "timedelta" | "timezone")
            | ("pathlib" | "pathlib._local", "PosixPath" | "WindowsPath")
            | (
                "builtins" | "__builtin__",
                "set" | "frozenset" | "bytes" | "bytearray" | "complex" | "list" | "int" | "long"
                | "float" | "bool" | "str" | "unicode" | "tuple" | "dict" | "range" | "xrange"
                | "slice",
            ) => Foreign::Plain,
            _ => {
                return Err(bad!(
                    "its pickle names {}.{}, which is refused; only tensors, arrays, plain containers and \
                     plain values can be read, and nothing is run",
                    // Python pickles `os.system` under its platform's module.
                    if module == "posix" { "os" } else { module }.escape_debug(),
                    name.escape_debug()
                ));
            }
        })
    }

    fn call(&mut self, arena: &mut Arena<Foreign>, callee: Item, arguments: Item) -> Result<Item> {
        let object = match (arena.foreign(callee)?, arena.list(arguments)?) {
            (Foreign::RebuildTensor { typed }, arguments) => Object::Foreign(Foreign::Value(
                Value::Tensor(self.tensor(arena, arguments, *typed)?.into()),
            )),
            (Foreign::RebuildParameter, &[tensor, ..]) => return Ok(tensor),
            (Foreign::RebuildFromType, &[callee, _, arguments, ..])
                if !matches!(arena.foreign(callee)?, Foreign::RebuildFromType) =>
            {
                return self.call(arena, callee, arguments);
            }
            (Foreign::Dict, _) => Object::Dict(Vec::new()),
            (Foreign::Plain, _) => return Ok(Item::Opaque),
            (Foreign::Encode, &[item @ Item::Object(index), ..]) => {
                let text = arena.text(item)?;
                let length =
                    self.lengths.entry(index).or_insert_with(|| text.chars().count() as u64);
                Object::Foreign(Foreign::Numpy(Numpy::Latin1(item, *length)))
            }
            (Foreign::TensorDataset, _) => Object::Foreign(Foreign::TensorDataset),
            (Foreign::Numpy(callee), arguments) => {
                Object::Foreign(Arrays { arena, start: self.start }.call(callee, arguments)?)
            }
            _ => return Err(malformed()),
        };
        Ok(arena.add(object))
    }

    fn build(&mut self, arena: &mut Arena<Foreign>, object: Item, state: Item) -> Result<()> {
        let built = match (arena.foreign(object), arena.get(state)) {
            (Ok(Foreign::Numpy(own)), _) => {
                Object::Foreign(Arrays { arena, start: self.start }.build(own, state)?)
            }
            (Ok(Foreign::TensorDataset), Some(Object::Dict(attributes))) => {
                let &[_, tensors] = &attributes[..] else { return Err(malformed()) };
                let tensors = arena.list(tensors).ok().filter(|all| all.len() <= MOST_TENSORS);
                Object::Foreign(Foreign::Tensors(tensors.ok_or_else(malformed)?.to_vec()))
            }
            // Attributes, such as the `_metadata` of a state dict.
            _ => return Ok(()),
        };
        arena.replace(object, built);
        Ok(())
    }

    fn persistent(&mut self, arena: &Arena<Foreign>, id: Item) -> Result<Foreign> {
        // The sixth is set for a view of a storage, which torch has not had since 0.4.
        let (&[_, class, key, _, _] | &[_, class, key, _, _, Item::None]) = arena.list(id)? else {
            return Err(malformed());
        };
        let (&Foreign::Type(dtype), key) = (arena.foreign(class)?, short(arena.text(key)?)?) else {
            return Err(malformed());
        };
        let number = *self.numbers.entry(key.clone()).or_insert_with(|| {
            self.storages.push((key.clone(), dtype.size() as u64));
            self.storages.len() - 1
        });
        Ok(Foreign::Storage(number, dtype))
    }
}

fn short(key: &Rc<str>) -> Result<&Rc<str>> {
    if key.len() <= MAX_KEY {
        Ok(key)
    } else {
        Err(bad!("a key is longer than the limit of {MAX_KEY} bytes"))
    }
}

impl Torch {
    fn tensor(&self, arena: &Arena<Foreign>, arguments: &[Item], typed: bool) -> Result<View> {
        let &[storage, offset, sizes, strides, ref rest @ ..] = arguments else {
            return Err(malformed());
        };
        let &Foreign::Storage(storage, mut dtype) = arena.foreign(storage)? else {
            return Err(malformed());
        };
        if typed {
            let told = arena.foreign(*rest.get(2).ok_or_else(malformed)?)?;
            dtype = if let Foreign::Type(dtype) = told { *dtype } else { return Err(malformed()) };
        }
        let flags = rest.get(2 + usize::from(typed)).and_then(|&flags| arena.get(flags));
        if matches!(flags, Some(Object::Dict(flags)) if !flags.is_empty()) {
            return Err(bad!(
                "a tensor is a lazy conjugate or negative; save it after resolve_conj()"
            ));
        }
        let bytes =
            |item: Item| item.count().map(|count| count.saturating_mul(dtype.size() as u64));
        let (sizes, strides) = (arena.list(sizes)?, arena.list(strides)?);
        limits::check_depth(sizes.len())?;
        if sizes.len() != strides.len() {
            return Err(malformed());
        }
        let dimensions =
            sizes.iter().zip(strides).map(|(&n, &stride)| Ok((n.count()?, bytes(stride)?)));
        let (dimensions, offset) = (dimensions.collect::<Result<_>>()?, bytes(offset)?);
        Ok(View {
            dtype,
            big_endian: self.big_endian,
            dimensions,
            offset,
            storage: Place::Numbered(storage),
            text: None,
        })
    }
}

/// `visits` bounds the work: a pickle can name one list many times over, at every level.
fn value(arena: &Arena<Foreign>, item: Item, depth: usize, visits: &mut usize) -> Result<Value> {
    *visits += 1;
    limits::check_depth(depth)?;
    limits::check_elements(*visits)?;
    let mut part = |item| value(arena, item, depth + 1, visits);
    Ok(match arena.get(item) {
        Some(Object::Foreign(Foreign::Value(value))) => value.clone(),
        Some(Object::Foreign(Foreign::Tensors(items))) => {
            Value::Dataset(items.iter().copied().map(part).collect::<Result<_>>()?)
        }
        Some(Object::Text(text, _)) => Value::Text(text.clone()),
        Some(Object::Tuple(items)) => {
            Value::Tuple(items.iter().copied().map(part).collect::<Result<_>>()?)
        }
        Some(Object::List(items)) => {
            Value::List(items.iter().copied().map(part).collect::<Result<_>>()?)
        }
        Some(Object::Dict(items)) => {
            let entries = items.as_chunks().0.iter().map(|&[key, item]| {
                let value = part(item)?;
                let key = match (key, arena.get(key)) {
                    (Item::Integer(key), _) => key.to_string().into(),
                    (Item::Bool(key), _) => u8::from(key).to_string().into(),
                    (_, Some(Object::Foreign(Foreign::Value(Value::Integer(key))))) => key.to_string().into(),
                    (_, Some(Object::Text(key, _))) if key.len() <= MAX_KEY => key.clone(),
                    _ if !value.holds_tensors() => "".into(),
                    _ => return Err(bad!("a tensor's key is neither an integer nor a string within the limit of {MAX_KEY} bytes")),
                };
                Ok((key, value))
            });
            Value::Dict(entries.collect::<Result<_>>()?)
        }
        Some(_) => Value::Other,
        None => match item {
            Item::None => Value::None,
            Item::Bool(flag) => Value::Bool(flag),
            Item::Integer(integer) => Value::Integer(integer),
            Item::Real(real) => Value::Real(real),
            Item::Opaque | Item::Object(_) => Value::Other,
        },
    })
}

impl Torch {
    fn load(&mut self, input: impl std::io::BufRead) -> Result<Value> {
        self.lengths.clear();
        let (arena, root) = pickle::load(input, self)?;
        value(&arena, root, 0, &mut 0)
    }
}

pub struct Pt;

impl FormatReader for Pt {
    const EXTENSIONS: &[&str] = &["pt", "pth"];
    const ACCESS: Access = Access::InPlace;
    type Contents = Contents;

    fn outline(input: &Input<'_>) -> Result<Outline<Contents>> {
        if input.object.head(2)? == b"PK" { archive(input) } else { legacy(input) }
    }
}

fn archive(input: &Input<'_>) -> Result<Outline<Contents>> {
    let (mut archive, mut torch) = (zip::open(input)?, Torch::default());
    let first = archive.name_for_index(0).transpose()?.unwrap_or_default();
    let folder = first.split('/').next().unwrap_or_default().to_owned();
    let find = |archive: &zip::Archive<'_>, name: &str| {
        archive.index_for_name(&format!("{folder}/{name}"))
    };

    if let Some(index) = find(&archive, "byteorder") {
        let mut order = Vec::new();
        archive.by_index(index)?.take(6).read_to_end(&mut order)?;
        torch.big_endian = order == b"big";
    }
    let index = find(&archive, "data.pkl")
        .ok_or_else(|| bad!("it is not a .pt file: it has no data.pkl"))?;
    let stored =
        zip::locate(input, &mut archive, index).ok().filter(|it| it.source == Source::File);
    torch.start = stored.map(|storage| storage.offset);
    let root = {
        let member = archive.by_index(index)?;
        limits::check_piece("its pickle", member.size())?;
        // torch can be told to write 0 for each checksum.
        let has_checksum = member.crc32() != 0;
        let mut pickle = BufReader::new(member);
        let root = torch.load(&mut pickle)?;
        if has_checksum {
            std::io::copy(&mut pickle.take(limits::PIECE), &mut std::io::sink())?;
        }
        root
    };
    choose::outline(input, &root, &mut |storage| {
        let key = &torch.storages[storage].0;
        let index = find(&archive, &format!("data/{key}"));
        zip::locate(input, &mut archive, index.ok_or_else(|| bad!("it lacks the storage {key:?}"))?)
    })
}

/// Five pickles: a magic number, a version, the platform, the value, and the storages' keys. Then each
/// storage, after its count of elements.
fn legacy(input: &Input<'_>) -> Result<Outline<Contents>> {
    let (mut file, mut torch) = (input.object.cursor(0..input.object.size), Torch::default());
    torch.load(&mut file)?;
    if !input.object.head(32)?.windows(LEGACY_MAGIC.len()).any(|bytes| bytes == LEGACY_MAGIC) {
        return Err(bad!("it is a plain pickle, and was not written by torch.save"));
    }
    torch.load(&mut file)?;
    torch.load(&mut file)?;
    torch.start = Some(file.stream_position()?);
    let root = torch.load(&mut file)?;
    torch.lengths.clear();
    let (arena, keys) = pickle::load(&mut file, &mut torch)?;

    let (mut storages, mut offset) = (HashMap::new(), file.stream_position()?);
    for &key in arena.list(keys)? {
        let number = *torch.numbers.get(short(arena.text(key)?)?).ok_or_else(malformed)?;
        let count = u64::from_le_bytes(input.object.read(offset, 8)?.try_into().expect("it has 8"));
        let range =
            input.object.range(offset + 8, count.saturating_mul(torch.storages[number].1))?;
        storages.insert(number, Storage::plain(range.start, range.end - range.start));
        offset = range.end;
    }
    choose::outline(input, &root, &mut |number| {
        storages.get(&number).copied().ok_or_else(malformed)
    })
}
