"""Cron guests in the text format."""

from wasmtime import wat2wasm

from tests.support.wat import MEMORY, OPTIONS

_FAILURE = r'(data (i32.const 16) "\01\00\00\00\00\00\00\00\20\00\00\00\06\00\00\00no 200")'


def fetching(url):
    """A core module whose job posts to `url`, and gives an error unless the status is 200."""
    return wat2wasm(f"""(module
      (import "fermyon:spin/http" "send-request" (func $send (param {"i32 " * 11})))
      (memory (export "memory") 1)
      {_FAILURE} (data (i32.const 256) "{url}")
      (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
      (func (export "handle-cron-event") (param i64) (result i32)
        (call $send (i32.const 1) (i32.const 256) (i32.const {len(url)})
          {"(i32.const 0) " * 7} (i32.const 64))
        (select (i32.const 16) (i32.const 0) (i32.or (i32.load8_u (i32.const 64))
          (i32.ne (i32.load16_u (i32.const 68)) (i32.const 200))))))""")


def component(body):
    """`body` has the timestamp as its first local, and gives 0 to succeed or 16 to fail."""
    return wat2wasm(f"""(component {MEMORY}
      (import "fermyon:spin-cron/cron-types@2.0.0" (instance $types
        (type $record (record (field "timestamp" u64))) (export "metadata" (type (eq $record)))
        (type $variant (variant (case "other" string))) (export "error" (type (eq $variant)))))
      (alias export $types "metadata" (type $metadata))
      (alias export $types "error" (type $error))
      (core module $main
        (import "memory" "memory" (memory 1)) {_FAILURE}
        (func (export "run") (param i64) (result i32) {body}))
      (core instance $main (instantiate $main (with "memory" (instance $memory))))
      (func (export "handle-cron-event") (param "metadata" $metadata)
        (result (result (error $error))) (canon lift (core func $main "run") {OPTIONS})))""")
