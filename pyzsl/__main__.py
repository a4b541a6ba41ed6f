from pyzsl.cli import main

main()
