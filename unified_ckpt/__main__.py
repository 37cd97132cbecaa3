from unified_ckpt.cli import main

main()
