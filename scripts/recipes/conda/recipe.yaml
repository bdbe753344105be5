# From the top of the checkout:  rattler-build build --recipe scripts/recipes/conda --output-dir build/conda
package:
  name: pinwatch
  version: "0.3.0"

source:
  path: ../../..

build:
  number: 0
  skip: not linux
  script:
    - cmake ${CMAKE_ARGS} -G Ninja -S . -B build/conda-build -D CMAKE_BUILD_TYPE=Release -D PINWATCH_REQUIRE_ALL=ON
    - cmake --build build/conda-build
    - cmake --install build/conda-build

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake >=3.20
    - ninja
  host:
    - cli11
    - elfutils
    - fmt
    - libfabric 1.22.*  # for its headers, which later builds lack
    - libunwind
    - liburing
    - nlohmann_json
    - rdma-core
    - simdjson
  run:
    - elfutils
  # The library opens the program's own libfabric, whichever that is.
  ignore_run_exports:
    from_package:
      - libfabric
  run_exports:
    - ${{ pin_subpackage('pinwatch', upper_bound='x') }}

tests:
  - script:
      - pinwatch doctor
      - pinwatch run -- true
  - package_contents:
      lib: [pinwatch, pinwatch-children, pinwatch-preload, pinwatch-sanitizer, pinwatch-ucp, pinwatch-ummunotify]
      include: [pinwatch/pinwatch.h]
      bin: [pinwatch, pinwatch-demo]

about:
  summary: A memory registration cache for RDMA and io_uring that does not go stale
  license: MIT
  license_file: LICENSE
