from isotrope.cli import main

raise SystemExit(main())
