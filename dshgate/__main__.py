from dshgate.gateway.cli.main import main

main()
