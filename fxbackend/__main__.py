from fusedk.cli import main

main()
