from lightning_rotreg.cli import main

if __name__ == "__main__":
    main()
