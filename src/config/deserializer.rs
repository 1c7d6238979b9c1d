//! Lets serde give types to a tree of settings.
//!
//! A variable can hold only text, and YAML guesses at types, so a single value is converted to the
//! type that its setting has: `cluster: 123` is text, and `count: "6"` is a number.

use std::num::{IntErrorKind, ParseIntError};

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error as _, IntoDeserializer, Unexpected, Visitor};

use super::mismatch::Mismatch;
use super::tree::Node;

impl Node {
    /// A number is written afresh, so `2.10` gives `2.1`. Stored key paths depend on that.
    fn into_text(self, wanted: &str) -> Result<String, Mismatch> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Bool(value) => Ok(value.to_string()),
            Self::Integer(value) => Ok(value.to_string()),
            Self::Float(value, _) => Ok(value.to_string()),
            Self::Null => Err(Mismatch::invalid_type(Unexpected::Unit, &wanted)),
            Self::List(_) => Err(Mismatch::invalid_type(Unexpected::Seq, &wanted)),
            Self::Section(_) => Err(Mismatch::invalid_type(Unexpected::Map, &wanted)),
        }
    }
}

impl<'de> Deserializer<'de> for Node {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self {
            Self::Null => visitor.visit_unit(),
            Self::Bool(value) => visitor.visit_bool(value),
            Self::Integer(value) => visitor.visit_i64(value),
            Self::Float(value, _) => visitor.visit_f64(value),
            Self::Text(text) => visitor.visit_string(text),
            Self::List(items) => visitor.visit_seq(SeqDeserializer::new(items.into_iter())),
            Self::Section(section) => visitor.visit_map(MapDeserializer::new(section.into_iter())),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_bool(match self {
            Self::Integer(value) => value != 0,
            Self::Float(value, _) => value != 0.0,
            other => {
                let text = other.into_text("true or false")?;
                match text.to_lowercase().as_str() {
                    "true" | "yes" | "on" | "1" => true,
                    "false" | "no" | "off" | "0" => false,
                    _ => return Err(Mismatch::custom(format!("{text:?} must be true or false"))),
                }
            }
        })
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        let text = self.into_text("a whole number")?;
        let number = text.trim().parse().map_err(|error: ParseIntError| match error.kind() {
            IntErrorKind::PosOverflow => format!("{text:?} is too large"),
            _ => format!("{text:?} must be a whole number, in digits alone"),
        });
        visitor.visit_u64(number.map_err(Mismatch::custom)?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_string(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_string(self.into_text("text")?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self {
            Self::Null => visitor.visit_none(),
            given => visitor.visit_some(given),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self {
            Self::List(_) => self.deserialize_any(visitor),
            _ => Err(Mismatch::custom("must be a list, with a `- ` before each item")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self {
            Self::Section(_) => self.deserialize_any(visitor),
            _ => Err(Mismatch::NotASection),
        }
    }

    /// A list fills the fields in order, which is why `admin: []` gives the defaults.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        match self {
            Self::List(_) => self.deserialize_any(visitor),
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        let text = self.into_text(&format!("one of {}", variants.join(", ")))?;
        visitor.visit_enum(text.into_deserializer())
    }

    // No setting has one of these types. A number type needs a method above to be read from text.
    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct
        identifier ignored_any
    }
}

impl IntoDeserializer<'_, Mismatch> for Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
