//! The ID that a consumer sees. nsqd's IDs repeat across topics, and this one must tell the messages
//! of all shards apart. It is the same on every attempt and every member.

use crate::handler::Delivery;
use crate::nsq::MessageId;
use crate::nsq::codec::{IDS_PER_TICK, TICK_SHIFT};
use crate::records::pack::MAX_ENTRIES;

pub type WireId = [u8; 16];

const COUNTER_BITS: u32 = IDS_PER_TICK.ilog2();
/// nsqd's ticks leave the two bits from here on at 0 until 2049.
const SPARE_SHIFT: u32 = 62;

/// The shard takes the place of the ten bits of nsqd's node.
pub fn id_of(delivery: &Delivery) -> WireId {
    const NODE: u64 = 0x3ff << COUNTER_BITS;
    let number = delivery.message.id.number();
    let number = if delivery.is_from_pack { without_node_bits(number) } else { number };
    MessageId::from_number(number & !NODE | u64::from(delivery.shard.0) << COUNTER_BITS).digits()
}

/// The ID of a message from a pack uses those bits too, for its pack's counter and its own index.
/// The two are seldom both large, so they share the counter's bits, and the spare ones say how.
fn without_node_bits(number: u64) -> u64 {
    let (tick, rest) = (number >> TICK_SHIFT << TICK_SHIFT, number % (1 << TICK_SHIFT));
    let (counter, index) = (rest / MAX_ENTRIES as u64, rest % MAX_ENTRIES as u64);
    let shared = (1..).zip([3, 5, 8]).find_map(|(split, index_bits): (u64, u32)| {
        let fits = index >> index_bits == 0 && counter >> (COUNTER_BITS - index_bits) == 0;
        fits.then_some(split << SPARE_SHIFT | tick | counter << index_bits | index)
    });
    // What remains, at over 500 messages for one shard in a millisecond, gets a hash of 52 bits.
    shared.unwrap_or_else(|| number.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) >> 2)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const TICK: u64 = 0x17d2_c4a1_b3c0_0000;

    #[test]
    fn a_plain_message_keeps_its_tick_and_counter() {
        let delivery = Delivery::new("k", "x").with_id(TICK | 0x25_f007).with_shard(3);
        assert_eq!(&id_of(&delivery), b"17d2c4a1b3c03007");
    }

    #[test]
    fn the_messages_of_packs_get_distinct_ids_on_every_shard() {
        let (mut delivery, mut ids) = (Delivery::new("k", "x"), BTreeSet::new());
        delivery.is_from_pack = true;
        let places = (0..600).flat_map(|pack| (0..9).map(move |index| (pack, index)));
        let places =
            places.chain((0..20).flat_map(|pack| (9..1024).map(move |index| (pack, index))));
        for (pack, index) in places {
            for (tick, shard) in [(TICK, 0), (TICK, 1), (TICK + (1 << TICK_SHIFT), 0)] {
                let delivery =
                    delivery.clone().with_id(tick + pack * 1024 + index).with_shard(shard);
                assert!(ids.insert(id_of(&delivery)), "{pack} {index}");
            }
        }
    }
}
