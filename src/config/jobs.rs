//! The `jobs` section, and cron schedules.

use std::fmt;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::{Deserialize, Deserializer, de};

use super::{count, seconds, values};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    pub name: String,
    /// Without one, only `jobs run` starts it.
    #[serde(default, deserialize_with = "cron")]
    schedule: Option<Cron>,
    #[serde(default = "utc", deserialize_with = "time_zone")]
    timezone: TimeZone,
    #[serde(deserialize_with = "values::list")]
    pub run: Vec<String>,
    #[serde(default, deserialize_with = "values::not_null")]
    pub items: Option<NonZeroU32>,
    /// How many items one member runs at once.
    #[serde(default = "count::<4>")]
    pub concurrency: NonZeroUsize,
    #[serde(default = "seconds::<3600>", deserialize_with = "values::duration")]
    pub timeout: Duration,
    #[serde(default)]
    pub retries: u32,
    #[serde(default = "seconds::<1>", deserialize_with = "values::duration")]
    pub backoff: Duration,
    #[serde(default)]
    pub on_missed: OnMissed,
    #[serde(default)]
    pub rerun_interrupted: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnMissed {
    #[default]
    Skip,
    RunOnce,
}

impl Job {
    pub fn schedule(&self) -> Option<Schedule<'_>> {
        self.schedule.as_ref().map(|cron| Schedule { cron, zone: &self.timezone })
    }
}

/// Times are Unix seconds.
#[derive(Clone, Copy)]
pub struct Schedule<'a> {
    cron: &'a Cron,
    zone: &'a TimeZone,
}

impl Schedule<'_> {
    pub fn next_after(self, time: i64) -> Option<i64> {
        let next = self.cron.find_next_occurrence(&self.zoned(time)?, false);
        next.ok().map(|next| next.timestamp().as_second())
    }

    pub fn latest_by(self, time: i64) -> Option<i64> {
        let latest = self.cron.find_previous_occurrence(&self.zoned(time)?, true);
        latest.ok().map(|latest| latest.timestamp().as_second())
    }

    fn zoned(self, time: i64) -> Option<ZonedDateTime> {
        Timestamp::from_second(time).ok().map(|time| time.to_zoned_datetime(self.zone.clone()))
    }
}

impl fmt::Display for Schedule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.cron, self.zone.iana_name().unwrap_or("UTC"))
    }
}

fn cron<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Cron>, D::Error> {
    let text = String::deserialize(input)?;
    let parser = CronParser::builder()
        .seconds(Seconds::Optional)
        .year(Year::Disallowed)
        .fixed_time_rule(FixedTimeRule::NoWildcard);
    let refuse = |cause: &dyn fmt::Display| {
        de::Error::custom(format!(
            "{text:?} must be a cron schedule, such as \"30 2 * * *\": {cause}"
        ))
    };
    let cron = parser.build().parse(&text).map_err(|error| refuse(&error))?;
    match (Schedule { cron: &cron, zone: &utc() }).next_after(0) {
        Some(_) => Ok(Some(cron)),
        None => Err(refuse(&"there is no such day")),
    }
}

fn time_zone<'de, D: Deserializer<'de>>(input: D) -> Result<TimeZone, D::Error> {
    values::parsed(
        input,
        |name| TimeZone::get(name).ok(),
        "an IANA time zone, such as Europe/Berlin",
    )
}

fn utc() -> TimeZone {
    TimeZone::UTC
}

#[cfg(test)]
mod tests {
    use crate::testing::job;

    /// The first three fires after `start`, in UTC.
    fn fires(schedule: &str, start: &str) -> Vec<String> {
        let job = job(&format!("schedule: '{schedule}', timezone: Europe/Berlin"));
        let (schedule, start) =
            (job.schedule().unwrap(), start.parse::<jiff::Timestamp>().unwrap());
        let fires = std::iter::successors(Some(start.as_second()), |&at| schedule.next_after(at));
        let show = |at| {
            assert_eq!(schedule.latest_by(at + 1), Some(at));
            jiff::Timestamp::from_second(at).unwrap().strftime("%d %H:%M").to_string()
        };
        fires.skip(1).take(3).map(show).collect()
    }

    #[test]
    fn a_fixed_time_runs_once_on_the_days_that_the_clocks_change() {
        assert_eq!(fires("30 2 * * *", "2026-03-28T00:00Z"), ["28 01:30", "29 01:00", "30 00:30"]);
        assert_eq!(fires("30 2 * * *", "2026-10-24T00:00Z"), ["24 00:30", "25 00:30", "26 01:30"]);
    }

    /// 1 June 2026 is a Monday.
    #[test]
    fn a_stepped_day_and_a_weekday_each_fire_unless_a_plus_joins_them() {
        let days = |fields| {
            let fires = fires(&format!("0 12 {fields}"), "2026-06-02T00:00Z");
            Vec::from_iter(fires.iter().map(|fire| &fire[..2])).join(" ")
        };
        assert_eq!(days("*/10 * MON"), "08 11 15");
        assert_eq!(days("*/2 * +MON"), "15 29 13");
        assert_eq!(days("10 * */6"), "06 07 10");
        assert_eq!(days("* * MON"), "08 15 22");
        assert_eq!([days("* * 0"), days("* * 7")], ["07 14 21", "07 14 21"]);
        assert_eq!(days("* * 6-7"), "06 07 13");
    }

    #[test]
    fn an_interval_keeps_its_pace_through_them() {
        assert_eq!(fires("30 * * * *", "2026-03-29T00:00Z"), ["29 00:30", "29 01:30", "29 02:30"]);
        assert_eq!(fires("30 * * * *", "2026-10-25T00:00Z"), ["25 00:30", "25 01:30", "25 02:30"]);
    }
}
