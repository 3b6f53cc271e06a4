cmake_minimum_required(VERSION 3.20)
project(groklab LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# A library per instruction set. In a single one, the linker could give an old CPU the AVX-512 copy
# of an inline function.
function(add_kernel name)
  add_library(_kernel_${name} MODULE src/groklab/native/ffi.cc)
  target_include_directories(_kernel_${name} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_link_libraries(_kernel_${name} PRIVATE Threads::Threads)
  target_compile_features(_kernel_${name} PRIVATE cxx_std_17)
  target_compile_options(_kernel_${name} PRIVATE -O3 -Wall -ffp-contract=fast -fno-math-errno ${ARGN})
  set_target_properties(_kernel_${name} PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  install(TARGETS _kernel_${name} DESTINATION groklab/engine)
endfunction()

add_kernel(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel(avx2 -mavx2 -mfma)
  add_kernel(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
endif()
