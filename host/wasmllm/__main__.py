from wasmllm.cli import main

main()
