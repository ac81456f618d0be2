from stageline.cli import main

raise SystemExit(main())
