# Builds a copy of llama.cpp, in ./tree, with its own CMake files and so with its own compiler flags.
cmake_minimum_required(VERSION 3.25)
project(gatetune C CXX)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)

# cuBLAS may come from pip, where CMake does not look.
# Only these headers are taken from there, since pip's other headers may be of another CUDA than nvcc's.
foreach(folder ${GATETUNE_INCLUDES})
    file(GLOB headers ${folder}/cublas*.h ${folder}/nvml.h)
    file(COPY ${headers} DESTINATION ${CMAKE_BINARY_DIR}/cuda-headers FOLLOW_SYMLINK_CHAIN)
endforeach()
foreach(library cublas cublasLt)
    add_library(CUDA::${library} INTERFACE IMPORTED GLOBAL)
    target_include_directories(CUDA::${library} INTERFACE ${CMAKE_BINARY_DIR}/cuda-headers)
    target_link_libraries(CUDA::${library} INTERFACE ${GATETUNE_CUBLAS})
endforeach()

if (GATETUNE_PROGRAMS)
    # A complete build's programs link the CUDA backend. The build records no path to CUDA's libraries, so the linker
    # may not find those that the backend needs. They are found when a program starts.
    if (GGML_CUDA)
        string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--allow-shlib-undefined")
    endif()
    add_subdirectory(tree)
    if (NOT GATETUNE_COMPLETE)
        # Argument parsing, chat templates, HTTP and images are slow to optimise, and take little of any timed step.
        foreach(target llama-common cpp-httplib mtmd server-context llama-server-impl)
            if (TARGET ${target})
                target_compile_options(${target} PRIVATE -O0)
            endif()
        endforeach()
        # This file passes over the whole vocabulary for each token that the server generates.
        set_source_files_properties(tree/common/sampling.cpp TARGET_DIRECTORY llama-common PROPERTIES COMPILE_OPTIONS -O2)
    endif()
    add_executable(gatetune-bench bench.cpp)
    target_compile_features(gatetune-bench PRIVATE cxx_std_17)
    target_link_libraries(gatetune-bench PRIVATE llama-common llama)
    add_executable(gatetune-logits logits.cpp)
    target_compile_features(gatetune-logits PRIVATE cxx_std_17)
    target_link_libraries(gatetune-logits PRIVATE llama)
else()
    add_subdirectory(tree/ggml)
endif()

if (TARGET ggml-cuda)
    get_target_property(sources ggml-cuda SOURCES)
    list(FILTER sources INCLUDE REGEX "/(${GATETUNE_SOURCES})\\.cu$")
    set_property(TARGET ggml-cuda PROPERTY SOURCES ${sources} ${CMAKE_SOURCE_DIR}/left-out.cpp)
    # A patched build takes the object files that earlier builds compiled from ./prebuilt. It is otherwise the same
    # project as the default build, so the two are linked in the same order.
    set_property(TARGET ggml-cuda PROPERTY CUDA_COMPILER_LAUNCHER sh ../reuse-object.sh ../prebuilt)
    target_link_libraries(ggml-cuda PRIVATE ${CMAKE_DL_LIBS})
endif()
