from p2p_gnb.cli import main

if __name__ == "__main__":
    main()
