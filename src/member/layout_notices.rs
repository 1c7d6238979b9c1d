//! Notices about how the stored layout fits this member's file and its limits.

use std::sync::Arc;

use super::{MemberContext, preflight};
use crate::config::Config;
use crate::records::Layout;
use crate::telemetry::{NoticeKind, NoticeSlot};

pub struct LayoutNotices {
    standalone: bool,
    disagreement: NoticeSlot,
    open_files: NoticeSlot,
    /// The settings and the layout that the notices were last worked out for.
    checked: Option<(Arc<Config>, Layout)>,
}

impl LayoutNotices {
    pub fn new(context: &MemberContext) -> Self {
        let notices = &context.telemetry.notices;
        Self {
            standalone: context.standalone,
            disagreement: notices
                .slot(NoticeKind::Config, "the stored layout is used, and the file disagrees"),
            open_files: notices.slot(NoticeKind::Process, "the open-file limit is too low"),
            checked: None,
        }
    }

    /// Does nothing unless the file was reloaded or the layout has changed.
    pub fn update(&mut self, config: &Arc<Config>, stored: &Layout) {
        if let Some((checked_config, checked_layout)) = &self.checked
            && Arc::ptr_eq(checked_config, config)
            && checked_layout == stored
        {
            return;
        }
        self.checked = Some((Arc::clone(config), stored.clone()));
        let remedy = match self.standalone {
            true => "Drain and restart to apply the file",
            false => "`nsqshard reshard N` applies a count, and the file's key, format and homes",
        };
        self.disagreement.set(match Layout::of_file(config) {
            Some(file) => stored.disagreement(&file).map(|how| format!("{how}. {remedy}")),
            None => {
                Some("it has no stream, so nothing is routed while this member leads".to_owned())
            }
        });
        self.open_files.set(preflight::open_file_shortage(config, stored));
    }
}
