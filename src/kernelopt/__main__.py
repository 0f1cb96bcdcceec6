from kernelopt.cli import main

raise SystemExit(main())
