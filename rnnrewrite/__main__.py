from rnnrewrite.cli import main

main()
