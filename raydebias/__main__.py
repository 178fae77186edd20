from raydebias.cli.main import main

main()
