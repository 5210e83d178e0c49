from kvstore_server.main import main

main()
