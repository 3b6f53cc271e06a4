from groklab.cli.main import main

main()
