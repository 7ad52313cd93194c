from fibench.cli.main import main

raise SystemExit(main())
