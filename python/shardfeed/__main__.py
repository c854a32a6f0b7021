from shardfeed._command import main

main()
