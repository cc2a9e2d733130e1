//! How a device describes the type of its readings: a [`code`], then what that code says follows.
//!
//! Counts and the lengths of names are varints. The description is made by the compiler, so it costs
//! firmware no code, and a type past a limit fails to build.

use core::marker::PhantomData;

use postcard_schema::Schema;
use postcard_schema::schema::{DataModelType, DataModelVariant, NamedType, NamedValue};

/// The longest description.
pub const MAX_BYTES: usize = 1024;

/// How many types may lie one inside another.
pub const MAX_DEPTH: usize = 16;

/// The first byte of a type's description.
pub mod code {
    /// No value.
    pub const UNIT: u8 = 0;
    /// `bool`.
    pub const BOOL: u8 = 1;
    /// `u8`.
    pub const U8: u8 = 2;
    /// `u16`.
    pub const U16: u8 = 3;
    /// `u32`.
    pub const U32: u8 = 4;
    /// `u64`.
    pub const U64: u8 = 5;
    /// `u128`.
    pub const U128: u8 = 6;
    /// `i8`.
    pub const I8: u8 = 7;
    /// `i16`.
    pub const I16: u8 = 8;
    /// `i32`.
    pub const I32: u8 = 9;
    /// `i64`.
    pub const I64: u8 = 10;
    /// `i128`.
    pub const I128: u8 = 11;
    /// `f32`.
    pub const F32: u8 = 12;
    /// `f64`.
    pub const F64: u8 = 13;
    /// A string or a `char`.
    pub const STRING: u8 = 14;
    /// A run of bytes.
    pub const BYTES: u8 = 15;
    /// Followed by a type.
    pub const OPTION: u8 = 16;
    /// Followed by the type of the elements; each reading says how many there are.
    pub const LIST: u8 = 17;
    /// Followed by a count and the type of the elements.
    pub const ARRAY: u8 = 18;
    /// Followed by a count and that many types.
    pub const TUPLE: u8 = 19;
    /// Followed by the types of the keys and of the values.
    pub const MAP: u8 = 20;
    /// Followed by a count, then a name and a type for each field.
    pub const STRUCT: u8 = 21;
    /// Followed by a count, then a name and a type for each variant.
    pub const ENUM: u8 = 22;
}

/// The description of `T`.
pub const fn of<T: Schema + ?Sized>() -> &'static [u8] {
    const {
        let length = Description::<0>::of(T::SCHEMA).length;
        // An array's length cannot depend on `T`, so take the smallest of a few that holds it.
        let padded = match length {
            0..=32 => Padded::<T, 32>::BYTES,
            33..=64 => Padded::<T, 64>::BYTES,
            65..=128 => Padded::<T, 128>::BYTES,
            129..=256 => Padded::<T, 256>::BYTES,
            257..=512 => Padded::<T, 512>::BYTES,
            513..=MAX_BYTES => Padded::<T, MAX_BYTES>::BYTES,
            _ => panic!("the description of this reading's type is longer than 1024 bytes"),
        };
        padded.split_at(length).0
    }
}

struct Padded<T: ?Sized, const N: usize>(PhantomData<T>);

impl<T: Schema + ?Sized, const N: usize> Padded<T, N> {
    const BYTES: &'static [u8] = &Description::<N>::of(T::SCHEMA).bytes;
}

/// The first `N` bytes of a description, and its whole length.
struct Description<const N: usize> {
    bytes: [u8; N],
    length: usize,
}

impl<const N: usize> Description<N> {
    const fn of(root: &NamedType) -> Self {
        let mut description = Self { bytes: [0; N], length: 0 };
        description.describe(root, 1);
        description
    }

    const fn describe(&mut self, named: &NamedType, depth: usize) {
        use DataModelType as Type;
        match *named.ty {
            Type::Unit | Type::UnitStruct => self.code(code::UNIT, depth),
            Type::Bool => self.code(code::BOOL, depth),
            Type::U8 => self.code(code::U8, depth),
            Type::U16 => self.code(code::U16, depth),
            Type::U32 => self.code(code::U32, depth),
            Type::U64 | Type::Usize => self.code(code::U64, depth),
            Type::U128 => self.code(code::U128, depth),
            Type::I8 => self.code(code::I8, depth),
            Type::I16 => self.code(code::I16, depth),
            Type::I32 => self.code(code::I32, depth),
            Type::I64 | Type::Isize => self.code(code::I64, depth),
            Type::I128 => self.code(code::I128, depth),
            Type::F32 => self.code(code::F32, depth),
            Type::F64 => self.code(code::F64, depth),
            Type::Char | Type::String => self.code(code::STRING, depth),
            Type::ByteArray => self.code(code::BYTES, depth),
            Type::NewtypeStruct(inner) => self.describe(inner, depth),
            Type::Option(inner) => {
                self.code(code::OPTION, depth);
                self.describe(inner, depth + 1);
            }
            Type::Seq(element) => {
                self.code(code::LIST, depth);
                self.describe(element, depth + 1);
            }
            // An array comes as a tuple that repeats its element, and only the name gives it away.
            Type::Tuple(elements @ [element, ..]) if matches!(named.name.as_bytes(), b"[T; N]") => {
                self.code(code::ARRAY, depth);
                self.varint(elements.len());
                self.describe(element, depth + 1);
            }
            Type::Tuple(elements) | Type::TupleStruct(elements) => self.tuple(elements, depth),
            Type::Map { key, val } => {
                self.code(code::MAP, depth);
                self.describe(key, depth + 1);
                self.describe(val, depth + 1);
            }
            Type::Struct(fields) => self.fields(fields, depth),
            Type::Enum(mut variants) => {
                self.code(code::ENUM, depth);
                self.varint(variants.len());
                while let [variant, rest @ ..] = variants {
                    self.name(variant.name);
                    self.variant(variant.ty, depth + 1);
                    variants = rest;
                }
            }
            Type::Schema => panic!("a reading cannot hold a schema"),
        }
    }

    const fn variant(&mut self, variant: &DataModelVariant, depth: usize) {
        match *variant {
            DataModelVariant::UnitVariant => self.code(code::UNIT, depth),
            DataModelVariant::NewtypeVariant(inner) | DataModelVariant::TupleVariant(&[inner]) => {
                self.describe(inner, depth);
            }
            DataModelVariant::TupleVariant(elements) => self.tuple(elements, depth),
            DataModelVariant::StructVariant(fields) => self.fields(fields, depth),
        }
    }

    const fn tuple(&mut self, mut elements: &[&NamedType], depth: usize) {
        self.code(code::TUPLE, depth);
        self.varint(elements.len());
        while let [element, rest @ ..] = elements {
            self.describe(element, depth + 1);
            elements = rest;
        }
    }

    const fn fields(&mut self, mut fields: &[&NamedValue], depth: usize) {
        self.code(code::STRUCT, depth);
        self.varint(fields.len());
        while let [field, rest @ ..] = fields {
            self.name(field.name);
            self.describe(field.ty, depth + 1);
            fields = rest;
        }
    }

    const fn code(&mut self, code: u8, depth: usize) {
        assert!(depth <= MAX_DEPTH, "this reading's type is nested more than 16 deep");
        self.byte(code);
    }

    const fn name(&mut self, name: &str) {
        self.varint(name.len());
        let mut bytes = name.as_bytes();
        while let [byte, rest @ ..] = bytes {
            self.byte(*byte);
            bytes = rest;
        }
    }

    const fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.byte(value as u8 | 0x80);
            value >>= 7;
        }
        self.byte(value as u8);
    }

    const fn byte(&mut self, byte: u8) {
        if self.length < N {
            self.bytes[self.length] = byte;
        }
        self.length += 1;
    }
}
