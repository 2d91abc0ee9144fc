from quantmesh.cli import main

main()
