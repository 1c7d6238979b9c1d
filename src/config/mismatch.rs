//! Why a value does not fit its setting. serde reports each case through a method of its own.

use std::fmt::Display;

use serde::de::{self, Expected, Unexpected};

use super::error::NOT_A_SECTION;

type Names = &'static [&'static str];

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("unknown setting; {}", suggest(given, allowed))]
    UnknownSetting { given: String, allowed: Names },
    #[error("unknown value {given:?}; {}", suggest(given, allowed))]
    UnknownValue { given: String, allowed: Names },
    /// Reported on the section that lacks this setting.
    #[error("is required")]
    Missing(&'static str),
    /// The value is left out, since it may be a secret in the wrong place.
    #[error("must be {wanted}, not {found}")]
    WrongType { wanted: String, found: &'static str },
    #[error("{NOT_A_SECTION}")]
    NotASection,
    #[error("{0}")]
    Other(String),
}

impl de::Error for Mismatch {
    fn custom<T: Display>(problem: T) -> Self {
        Self::Other(problem.to_string())
    }

    fn unknown_field(given: &str, allowed: Names) -> Self {
        Self::UnknownSetting { given: given.to_owned(), allowed }
    }

    fn unknown_variant(given: &str, allowed: Names) -> Self {
        Self::UnknownValue { given: given.to_owned(), allowed }
    }

    fn missing_field(name: &'static str) -> Self {
        Self::Missing(name)
    }

    fn invalid_type(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Unit => "empty",
            Unexpected::Bool(_) => "true or false",
            Unexpected::Signed(_) | Unexpected::Unsigned(_) | Unexpected::Float(_) => "a number",
            Unexpected::Seq => "a list",
            Unexpected::Map => "a section",
            _ => "text",
        };
        Self::WrongType { wanted: wanted.to_string(), found }
    }

    /// Only the integer types use this, for a number outside their range.
    fn invalid_value(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        match found {
            Unexpected::Unsigned(0) => Self::custom("\"0\" must be a whole number above 0"),
            Unexpected::Unsigned(number) => Self::custom(format!("\"{number}\" is too large")),
            _ => Self::custom(format!("must be {wanted}")),
        }
    }

    /// A list stands where a section should, and is too short to fill it.
    fn invalid_length(_: usize, _: &dyn Expected) -> Self {
        Self::NotASection
    }
}

/// Lists the allowed names, after the nearest one if it is near enough to be a typo.
fn suggest(given: &str, allowed: Names) -> String {
    let given = given.to_lowercase();
    let scored = allowed.iter().map(|name| (strsim::jaro_winkler(&given, name), name));
    let nearest = scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.7);
    let hint = nearest.map(|(_, name)| format!("did you mean {name}? ")).unwrap_or_default();
    format!("{hint}Allowed: {}", allowed.join(", "))
}
