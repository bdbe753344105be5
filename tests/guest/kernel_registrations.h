#pragma once

/* How many memory regions this process has had the kernel make. */
long kernel_registrations(void);
