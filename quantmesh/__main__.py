from quantmesh.cli.app import main

main()
