//! Walks a postcard reading along its [`Shape`], into a flat object.
//!
//! Every value adds at least one field, an empty one as `null`. So the object's limit of size also
//! bounds the work, even for billions of elements that take no bytes.

use serde::Deserialize;

use super::shape::{Named, Scalar, Shape};
use crate::flat::{FlatObject, Hex, Level, TooLarge};

/// Why a reading could not be turned into JSON.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error("it ends before its type does")]
    Truncated,
    #[error("{0} byte(s) are left over after its type ends")]
    LeftOver(usize),
    #[error("the value at byte {0} is not valid for its type")]
    Invalid(usize),
    #[error("its time is after the year 9999")]
    Time,
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
}

/// Adds the fields of `payload` to `object`.
pub(crate) fn decode(shape: &Shape, payload: &[u8], object: &mut FlatObject) -> Result<(), DecodeError> {
    let mut decoder = Decoder { payload, at: 0, object };
    decoder.value(shape)?;
    match payload.len() - decoder.at {
        0 => Ok(()),
        bytes => Err(DecodeError::LeftOver(bytes)),
    }
}

/// The bytes of a raw reading, which follow their length.
pub(crate) fn raw(payload: &[u8]) -> Result<&[u8], DecodeError> {
    match postcard::take_from_bytes(payload).map_err(|_| DecodeError::Truncated)? {
        (bytes, []) => Ok(bytes),
        (_, rest) => Err(DecodeError::LeftOver(rest.len())),
    }
}

struct Decoder<'a> {
    payload: &'a [u8],
    at: usize,
    object: &'a mut FlatObject,
}

/// A scalar's value, which serializes as itself.
#[derive(serde::Serialize)]
#[serde(untagged)]
enum Value<'a> {
    Null,
    Bool(bool),
    Unsigned(u128),
    Signed(i128),
    F32(f32),
    F64(f64),
    Text(&'a str),
    Bytes(Hex<'a>),
}

impl<'a> Decoder<'a> {
    fn value(&mut self, shape: &Shape) -> Result<(), DecodeError> {
        match shape {
            Shape::Scalar(scalar) => {
                let value = self.scalar(*scalar)?;
                Ok(self.object.put(value)?)
            }
            Shape::Option(inner) if self.take()? => self.value(inner),
            Shape::Option(_) => Ok(self.object.put(())?),
            Shape::List(element) => {
                let count = self.count()?;
                self.parts(count, |this, index| Ok((this.object.enter_index(index), element)))
            }
            Shape::Array(count, element) => {
                self.parts(*count as usize, |this, index| Ok((this.object.enter_index(index), element)))
            }
            Shape::Tuple(parts) => {
                self.parts(parts.len(), |this, index| Ok((this.object.enter_index(index), &parts[index])))
            }
            Shape::Struct(fields) => self.parts(fields.len(), |this, index| Ok(this.enter(&fields[index]))),
            Shape::Map(key, value) => {
                let count = self.count()?;
                self.parts(count, |this, _| Ok((this.enter_key(*key)?, value)))
            }
            Shape::MapByName(names, value) => {
                let count = self.count()?;
                self.parts(count, |this, _| Ok((this.variant(names).map(|name| this.enter(name))?.0, value)))
            }
            Shape::Enum(variants) => {
                let variant @ (name, data) = self.variant(variants)?;
                self.object.put(&**name)?;
                match data {
                    Shape::Scalar(Scalar::Unit) => Ok(()),
                    _ => self.parts(1, |this, _| Ok(this.enter(variant))),
                }
            }
        }
    }

    /// Decodes `count` parts; `enter` steps into each and gives its shape.
    fn parts<'s>(
        &mut self,
        count: usize,
        enter: impl Fn(&mut Self, usize) -> Result<(Level, &'s Shape), DecodeError>,
    ) -> Result<(), DecodeError> {
        if count == 0 {
            self.object.put(())?;
        }
        for index in 0..count {
            let (level, shape) = enter(self, index)?;
            self.value(shape)?;
            self.object.leave(level);
        }
        Ok(())
    }

    fn enter<'s>(&mut self, (name, shape): &'s Named) -> (Level, &'s Shape) {
        (self.object.enter(name), shape)
    }

    fn enter_key(&mut self, key: Scalar) -> Result<Level, DecodeError> {
        Ok(match self.scalar(key)? {
            Value::Text(name) => self.object.enter(name),
            other => {
                let json = serde_json::to_string(&other).expect("a scalar can be written to memory");
                self.object.enter(json.trim_matches('"'))
            }
        })
    }

    fn variant<'s>(&mut self, variants: &'s [Named]) -> Result<&'s Named, DecodeError> {
        let at = self.at;
        variants.get(self.count()?).ok_or(DecodeError::Invalid(at))
    }

    fn scalar(&mut self, scalar: Scalar) -> Result<Value<'a>, DecodeError> {
        Ok(match scalar {
            Scalar::Unit => Value::Null,
            Scalar::Bool => Value::Bool(self.take()?),
            Scalar::U8 => Value::Unsigned(self.take::<u8>()?.into()),
            Scalar::U16 => Value::Unsigned(self.take::<u16>()?.into()),
            Scalar::U32 => Value::Unsigned(self.take::<u32>()?.into()),
            Scalar::U64 => Value::Unsigned(self.take::<u64>()?.into()),
            Scalar::U128 => Value::Unsigned(self.take()?),
            Scalar::I8 => Value::Signed(self.take::<i8>()?.into()),
            Scalar::I16 => Value::Signed(self.take::<i16>()?.into()),
            Scalar::I32 => Value::Signed(self.take::<i32>()?.into()),
            Scalar::I64 => Value::Signed(self.take::<i64>()?.into()),
            Scalar::I128 => Value::Signed(self.take()?),
            Scalar::F32 => Value::F32(self.take()?),
            Scalar::F64 => Value::F64(self.take()?),
            Scalar::String => Value::Text(self.take()?),
            Scalar::Bytes => Value::Bytes(Hex(self.take()?)),
        })
    }

    fn count(&mut self) -> Result<usize, DecodeError> {
        Ok(self.take::<u32>()? as usize)
    }

    fn take<T: Deserialize<'a>>(&mut self) -> Result<T, DecodeError> {
        let (value, rest) =
            postcard::take_from_bytes(&self.payload[self.at..]).map_err(|error| match error {
                postcard::Error::DeserializeUnexpectedEnd => DecodeError::Truncated,
                _ => DecodeError::Invalid(self.at),
            })?;
        self.at = self.payload.len() - rest.len();
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use dormouse_client::Schema;
    use dormouse_client::wire::schema::{self, code};
    use serde::Serialize;

    use super::*;

    /// The fields after the gateway's, without braces.
    fn fields(description: &[u8], payload: &[u8]) -> Result<String, DecodeError> {
        let mut object = FlatObject::new();
        object.begin("d", "g", 5)?;
        let start = object.size_bytes() + 1;
        decode(&Shape::parse(description).unwrap(), payload, &mut object)?;
        let json = str::from_utf8(object.finish()).unwrap();
        Ok(json[start..json.len() - 1].to_owned())
    }

    fn json<T: Serialize + Schema>(reading: T) -> String {
        fields(schema::of::<T>(), postcard::to_slice(&reading, &mut [0; 512]).unwrap()).unwrap()
    }

    #[derive(Serialize, Schema, PartialEq, Eq, PartialOrd, Ord)]
    enum Side {
        Left,
        Right,
    }

    #[derive(Serialize, Schema)]
    enum State {
        Idle,
        Running(Rpm),
        Fault { code: u8, text: &'static str },
        Between(i8, i8),
    }

    #[derive(Serialize, Schema)]
    struct Rpm(u16);

    #[test]
    fn numbers_keep_their_shortest_digits_and_their_whole_range() {
        assert_eq!(json(23.7f32), r#""value":23.7"#);
        assert_eq!(json(0.1f64 + 0.2), r#""value":0.30000000000000004"#);
        assert_eq!(json([f32::NAN, f32::INFINITY]), r#""value_0":null,"value_1":null"#);
        macro_rules! extremes {
            ($($type:ty),*) => {$(
                let (min, max) = (<$type>::MIN, <$type>::MAX);
                assert_eq!(json((min, max)), format!(r#""value_0":{min},"value_1":{max}"#));
            )*};
        }
        extremes!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);
    }

    #[test]
    fn nested_values_are_named_by_their_path() {
        #[derive(Serialize, Schema)]
        struct Wind {
            speed: f32,
            gusts: [u8; 2],
        }
        #[derive(Serialize, Schema)]
        struct Weather {
            wind: Option<Wind>,
            rain: Option<Wind>,
            #[serde(rename = "ts")]
            uptime: u32,
            notes: Vec<(char, bool)>,
            none: Vec<u8>,
        }
        let wind = Some(Wind { speed: 2.5, gusts: [3, 4] });
        assert_eq!(
            json(Weather { wind, rain: None, uptime: 9, notes: vec![('é', true)], none: vec![] }),
            r#""wind_speed":2.5,"wind_gusts_0":3,"wind_gusts_1":4,"rain":null,"reading_ts":9,"notes_0_0":"é","notes_0_1":true,"none":null"#
        );
    }

    #[test]
    fn an_enum_gives_its_variant_and_then_the_data_under_that_name() {
        #[derive(Serialize, Schema)]
        struct Pump {
            state: State,
        }
        let pump = |state| json(Pump { state });
        assert_eq!(pump(State::Idle), r#""state":"Idle""#);
        assert_eq!(pump(State::Running(Rpm(900))), r#""state":"Running","state_Running":900"#);
        assert_eq!(
            pump(State::Between(-1, 1)),
            r#""state":"Between","state_Between_0":-1,"state_Between_1":1"#
        );
        assert_eq!(
            json(State::Fault { code: 7, text: "dry" }),
            r#""value":"Fault","Fault_code":7,"Fault_text":"dry""#
        );
        assert_eq!(json(Ok::<u8, ()>(1)), r#""value":"Ok","Ok":1"#);
    }

    #[test]
    fn the_keys_of_a_map_name_fields_and_bytes_are_hexadecimal() {
        assert_eq!(json(BTreeMap::from([("a", 1u8), ("device", 2)])), r#""a":1,"reading_device":2"#);
        assert_eq!(json(BTreeMap::from([(-4i16, true)])), r#""-4":true"#);
        assert_eq!(json(BTreeMap::from([(Side::Left, 1u8), (Side::Right, 2)])), r#""Left":1,"Right":2"#);
        assert_eq!(fields(&[code::BYTES], &[2, 0x0a, 0xff]).unwrap(), r#""value":"0aff""#);
    }

    #[test]
    fn a_reading_that_does_not_match_its_type_gives_the_reason() {
        assert_eq!(fields(&[code::F32], &[1, 2]), Err(DecodeError::Truncated));
        assert_eq!(fields(&[code::U8], &[1, 2, 3]), Err(DecodeError::LeftOver(2)));
        assert_eq!(fields(schema::of::<(u8, bool)>(), &[1, 2]), Err(DecodeError::Invalid(1)));
        assert_eq!(fields(schema::of::<Side>(), &[2]), Err(DecodeError::Invalid(0)));
        assert_eq!(fields(&[code::STRING], &[1, 0xff]), Err(DecodeError::Invalid(0)));
    }

    #[test]
    fn billions_of_empty_elements_stop_at_the_limit() {
        let billions = [0xff, 0xff, 0xff, 0xff, 0x0f];
        let array = [&[code::ARRAY][..], &billions].concat();
        for (description, payload) in [
            (vec![code::LIST, code::UNIT], &billions[..]),
            (vec![code::LIST, code::STRUCT, 0], &billions),
            (vec![code::MAP, code::UNIT, code::TUPLE, 0], &billions),
            ([&array[..], &array, &[code::ARRAY, 0, code::U8]].concat(), &[]),
        ] {
            assert_eq!(fields(&description, payload), Err(TooLarge.into()));
        }
    }

    #[test]
    fn random_types_and_readings_give_an_error_or_flat_json_with_distinct_keys() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut decoded = 0;
        for _ in 0..200_000 {
            let mut bytes = |length, pick: fn(&mut fastrand::Rng) -> u8| -> Vec<u8> {
                (0..random.usize(..length)).map(|_| pick(&mut random)).collect()
            };
            let description =
                bytes(9, |random| if random.bool() { random.u8(..3) } else { random.u8(12..24) });
            let payload = bytes(6, |random| random.u8(..) >> random.u8(..8));
            let Ok(Ok(fields)) = Shape::parse(&description).map(|_| fields(&description, &payload)) else {
                continue;
            };
            let object: BTreeMap<String, serde_json::Value> =
                serde_json::from_str(&format!("{{{fields}}}")).unwrap();
            assert!(object.values().all(|value| !value.is_object() && !value.is_array()), "{fields}");
            assert_eq!(
                object.len(),
                fields.matches("\":").count() - fields.matches("\\\":").count(),
                "{fields}"
            );
            decoded += 1;
        }
        assert!(decoded > 1000, "only {decoded} cases reached the decoder's end");
    }
}
