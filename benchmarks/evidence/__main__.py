from benchmarks.evidence.runner import main

main()
