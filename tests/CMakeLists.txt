find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_subdirectory(backend)
add_subdirectory(bench)
add_subdirectory(checkpoint)
