// The linker puts this in place of Registry::post, in a copy of libpinwatch that is otherwise the
// same. That copy's hooks and kernel source see each memory change, and it invalidates nothing.
bool drop_the_change() asm("__wrap_" REGISTRY_POST);
bool drop_the_change() { return false; }
