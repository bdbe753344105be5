/* Calls back into the program while dlopen or dlclose holds the loader's lock. */
void under_the_loaders_lock(void);

__attribute__((constructor, destructor)) static void call_back(void) { under_the_loaders_lock(); }
