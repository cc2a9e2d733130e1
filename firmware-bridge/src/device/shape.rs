//! The type of a device's readings, read from its description within limits of size and depth.

use dormouse_client::wire::schema::{MAX_BYTES, MAX_DEPTH, code};
use serde::Deserialize;

/// A type, as far as decoding it and naming its parts need.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Scalar(Scalar),
    Option(Box<Shape>),
    List(Box<Shape>),
    Array(u32, Box<Shape>),
    Tuple(Box<[Shape]>),
    Map(Scalar, Box<Shape>),
    Struct(Box<[Named]>),
    Enum(Box<[Named]>),
    /// A map whose keys are the names of an enum's variants.
    MapByName(Box<[Named]>, Box<Shape>),
}

/// A field or a variant.
pub(crate) type Named = (Box<str>, Shape);

/// A type with no parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub(crate) enum Scalar { Unit, Bool, U8, U16, U32, U64, U128, I8, I16, I32, I64, I128, F32, F64, String, Bytes }

/// Why a description was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ShapeError {
    #[error("its description is longer than {MAX_BYTES} bytes")]
    TooLong,
    #[error("it is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("its description holds the unknown code {0}")]
    UnknownCode(u8),
    #[error("it holds a map whose keys have parts, and so cannot name a field")]
    MapKey,
    #[error("its description is malformed")]
    Malformed,
}

impl Shape {
    pub(crate) fn parse(description: &[u8]) -> Result<Self, ShapeError> {
        if description.len() > MAX_BYTES {
            return Err(ShapeError::TooLong);
        }
        let mut parser = Parser(description);
        let shape = parser.shape(1)?;
        if parser.0.is_empty() { Ok(shape) } else { Err(ShapeError::Malformed) }
    }

    /// The memory that it takes.
    pub(crate) fn size_bytes(&self) -> usize {
        let of_named = |parts: &[Named]| -> usize {
            parts.iter().map(|(name, shape)| size_of_val(name) + name.len() + shape.size_bytes()).sum()
        };
        size_of::<Self>()
            + match self {
                Self::Scalar(_) => 0,
                Self::Option(inner) | Self::List(inner) | Self::Array(_, inner) | Self::Map(_, inner) => {
                    inner.size_bytes()
                }
                Self::Tuple(parts) => parts.iter().map(Self::size_bytes).sum(),
                Self::Struct(parts) | Self::Enum(parts) => of_named(parts),
                Self::MapByName(names, value) => of_named(names) + value.size_bytes(),
            }
    }
}

struct Parser<'a>(&'a [u8]);

impl<'a> Parser<'a> {
    fn shape(&mut self, depth: usize) -> Result<Shape, ShapeError> {
        if depth > MAX_DEPTH {
            return Err(ShapeError::TooDeep);
        }
        let inner = |parser: &mut Self| parser.shape(depth + 1);
        let named = |parser: &mut Self| Ok((parser.take::<&str>()?.into(), inner(parser)?));
        Ok(match self.take()? {
            code::OPTION => Shape::Option(inner(self)?.into()),
            code::LIST => Shape::List(inner(self)?.into()),
            code::ARRAY => Shape::Array(self.take()?, inner(self)?.into()),
            code::TUPLE => Shape::Tuple(self.counted(inner)?),
            code::STRUCT => Shape::Struct(self.counted(named)?),
            code::ENUM => Shape::Enum(self.counted(named)?),
            code::MAP => match inner(self)? {
                Shape::Scalar(key) => Shape::Map(key, inner(self)?.into()),
                Shape::Enum(names) if names.iter().all(|(_, data)| *data == Shape::Scalar(Scalar::Unit)) => {
                    Shape::MapByName(names, inner(self)?.into())
                }
                _ => return Err(ShapeError::MapKey),
            },
            other => Shape::Scalar(scalar(other)?),
        })
    }

    /// Every part takes a byte or more, so a huge count runs out of input before it runs out of memory.
    fn counted<T>(
        &mut self,
        part: impl Fn(&mut Self) -> Result<T, ShapeError>,
    ) -> Result<Box<[T]>, ShapeError> {
        (0..self.take::<u32>()?).map(|_| part(self)).collect()
    }

    fn take<T: Deserialize<'a>>(&mut self) -> Result<T, ShapeError> {
        let (value, rest) = postcard::take_from_bytes(self.0).map_err(|_| ShapeError::Malformed)?;
        self.0 = rest;
        Ok(value)
    }
}

fn scalar(code: u8) -> Result<Scalar, ShapeError> {
    Ok(match code {
        code::UNIT => Scalar::Unit,
        code::BOOL => Scalar::Bool,
        code::U8 => Scalar::U8,
        code::U16 => Scalar::U16,
        code::U32 => Scalar::U32,
        code::U64 => Scalar::U64,
        code::U128 => Scalar::U128,
        code::I8 => Scalar::I8,
        code::I16 => Scalar::I16,
        code::I32 => Scalar::I32,
        code::I64 => Scalar::I64,
        code::I128 => Scalar::I128,
        code::F32 => Scalar::F32,
        code::F64 => Scalar::F64,
        code::STRING => Scalar::String,
        code::BYTES => Scalar::Bytes,
        unknown => return Err(ShapeError::UnknownCode(unknown)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_descriptions_are_refused_with_the_cause() {
        let nested = |depth: usize| [vec![code::OPTION; depth - 1], vec![code::U8]].concat();
        assert!(Shape::parse(&nested(MAX_DEPTH)).is_ok());
        for (description, error) in [
            (nested(MAX_DEPTH + 1), ShapeError::TooDeep),
            (nested(MAX_BYTES + 1), ShapeError::TooLong),
            (vec![], ShapeError::Malformed),
            (vec![code::U8, code::U8], ShapeError::Malformed),
            (vec![code::TUPLE, 0xff, 0xff, 0xff, 0xff, 0x0f, code::UNIT], ShapeError::Malformed),
            (vec![code::STRUCT, 1, 1, 0xff, code::U8], ShapeError::Malformed),
            (vec![code::MAP, code::LIST, code::U8, code::U8], ShapeError::MapKey),
            (vec![99], ShapeError::UnknownCode(99)),
        ] {
            assert_eq!(Shape::parse(&description), Err(error), "{description:?}");
        }
    }
}
