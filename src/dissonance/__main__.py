from dissonance.cli.app import main

main()
