from robustlr.cli import main

raise SystemExit(main())
