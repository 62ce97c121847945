;; An app that takes all it can of one thing, or asks for little. The path's last letter chooses.
;;
;;   /ping     answers at once              /spin     computes for ever
;;   /infer    eight tokens from "model"    /store    asks its store for a key, for ever
;;   /query    runs the body as SQL         /marshal  passes 100,000 values, for ever
;;   /hold     fills a MiB for each byte of the body, and sleeps for an hour
(module
  (import "fermyon:spin/llm" "infer"
    (func $infer (param i32 i32 i32 i32 i32 i32 f32 i32 f32 i32 f32 i32)))
  (import "fermyon:spin/key-value" "open" (func $open_store (param i32 i32 i32)))
  (import "fermyon:spin/key-value" "exists" (func $exists (param i32 i32 i32 i32)))
  (import "fermyon:spin/sqlite" "open" (func $open_database (param i32 i32 i32)))
  (import "fermyon:spin/sqlite" "execute" (func $execute (param i32 i32 i32 i32 i32 i32)))
  (import "wasi_snapshot_preview1" "poll_oneoff" (func $poll (param i32 i32 i32 i32) (result i32)))

  ;; Names are at 0, a call's result at 64, the response at 128, a timer at 192 and the heap at
  ;; 1,024. The second MiB and the third stay zero, which reads as a list of integers.
  (memory (export "memory") 48)
  (data (i32.const 0) "defaultmodelpong")
  (global $top (mut i32) (i32.const 1024))

  (func (export "cabi_realloc") (param i32 i32 i32) (param $size i32) (result i32)
    (global.get $top)
    (global.set $top
      (i32.and (i32.add (i32.add (global.get $top) (local.get $size)) (i32.const 7)) (i32.const -8))))

  (func $respond (param $status i32) (param $text i32) (param $size i32) (result i32)
    (i32.store16 (i32.const 128) (local.get $status))
    (i32.store8 (i32.const 144) (i32.const 1))
    (i32.store (i32.const 148) (local.get $text))
    (i32.store (i32.const 152) (local.get $size))
    (i32.const 128))

  (func $status (result i32)
    (select (i32.const 502) (i32.const 200) (i32.load8_u (i32.const 64))))

  (func $database (result i32)
    (call $open_database (i32.const 0) (i32.const 7) (i32.const 64))
    (i32.load (i32.const 68)))

  (func (export "fermyon:spin/inbound-http#handle-request")
    (param i32) (param $path i32) (param $path_size i32) (param i32 i32 i32 i32 i32)
    (param $body i32) (param $size i32) (result i32)
    (local $letter i32) (local $opened i32)
    (local.set $letter
      (i32.load8_u (i32.sub (i32.add (local.get $path) (local.get $path_size)) (i32.const 1))))

    (loop $again (br_if $again (i32.eq (local.get $letter) (i32.const 0x6e))))  ;; n

    (if (i32.eq (local.get $letter) (i32.const 0x65)) (then  ;; e
      (call $open_store (i32.const 0) (i32.const 7) (i32.const 64))
      (local.set $opened (i32.load (i32.const 68)))
      (loop $again
        (call $exists (local.get $opened) (i32.const 0) (i32.const 7) (i32.const 64))
        (br $again))))

    (if (i32.eq (local.get $letter) (i32.const 0x6c)) (then  ;; l
      (local.set $opened (call $database))
      (loop $again
        (global.set $top (i32.const 1024))
        (call $execute (local.get $opened) (i32.const 0) (i32.const 0)
          (i32.const 0x100000) (i32.const 100000) (i32.const 64))
        (br $again))))

    (if (i32.eq (local.get $letter) (i32.const 0x79)) (then  ;; y
      (call $execute (call $database) (local.get $body) (local.get $size)
        (i32.const 0) (i32.const 0) (i32.const 64))
      (return (call $respond (call $status) (i32.const 0) (i32.const 0)))))

    (if (i32.eq (local.get $letter) (i32.const 0x72)) (then  ;; r
      (call $infer (i32.const 7) (i32.const 5) (local.get $body) (local.get $size) (i32.const 1)
        (i32.const 8) (f32.const 1) (i32.const 0) (f32.const 0) (i32.const 1) (f32.const 1)
        (i32.const 64))
      (return (call $respond (call $status) (i32.load (i32.const 68))
        (select (i32.const 0) (i32.load (i32.const 72)) (i32.load8_u (i32.const 64)))))))

    (if (i32.eq (local.get $letter) (i32.const 0x64)) (then  ;; d
      (memory.fill
        (i32.shl (memory.grow (i32.shl (local.get $size) (i32.const 4))) (i32.const 16))
        (i32.const 1) (i32.shl (local.get $size) (i32.const 20)))
      (i32.store (i32.const 208) (i32.const 1))
      (i64.store (i32.const 216) (i64.const 3600000000000))
      (drop (call $poll (i32.const 192) (i32.const 256) (i32.const 1) (i32.const 64)))))

    (call $respond (i32.const 200) (i32.const 12) (i32.const 4))))
