CHAOS_SECONDS ?= 300
FUZZ_SECONDS ?= 180
SCRIPTS := .ci/run $(filter-out scripts/servers,$(wildcard scripts/*))

.PHONY: build servers demo up down test chaos bench fuzz lint

build:
	cargo build --locked --release

servers:
	@scripts/build-servers

demo: build servers
	@scripts/demo

up: build servers
	@scripts/playground up

down:
	@scripts/playground down

test: servers
	cargo test --locked

# Every scenario, the slow ones too, then random faults. CHAOS_SEED=N repeats a round.
chaos: servers
	cargo test --locked --release --lib --test system -- --include-ignored --skip random_faults
	CHAOS_SECONDS=$(CHAOS_SECONDS) cargo test --locked --release --test system -- --ignored --nocapture random_faults

# ONLY=routing runs one section.
bench: servers
	cargo bench --locked --bench bench -- $(ONLY)

# Needs cargo-fuzz. The code is safe Rust, so it runs with no sanitizer and on the stable toolchain.
fuzz:
	for target in $$(cargo fuzz list); do \
	  cargo fuzz run --sanitizer none $$target -- -dict=fuzz/words.dict -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

lint:
	cargo fmt --check
	rustfmt --check --edition 2024 fuzz/targets/*.rs
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck --external-sources $(SCRIPTS)
