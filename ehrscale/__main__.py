from ehrscale.cli import main

main()
