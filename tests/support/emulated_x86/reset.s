# A ROM that takes the processor from reset to 64-bit mode with every register file on, and calls the code at 1 MiB.
        .code16
start:  cli
        lgdtl   %cs:descriptor
        movl    %cr0, %eax
        orl     $1, %eax
        movl    %eax, %cr0
        ljmpl   $8, $0xf0000 + protected

        .code32
protected:
        movw    $16, %ax
        movw    %ax, %ds
        movw    %ax, %es
        movw    %ax, %ss
        movl    $0x2003, 0x1000         # the page tables map the first GiB to itself, as one page
        movl    $0, 0x1004
        movl    $0x83, 0x2000
        movl    $0, 0x2004
        movl    $0x1000, %eax
        movl    %eax, %cr3
        movl    $0x40620, %eax          # PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
        movl    %eax, %cr4
        movl    $0xc0000080, %ecx       # EFER.LME
        rdmsr
        orl     $0x100, %eax
        wrmsr
        movl    $0x80000033, %eax       # paging, with the floating-point unit
        movl    %eax, %cr0
        ljmpl   $24, $0xf0000 + long

        .code64
long:   xorl    %ecx, %ecx
        xorl    %edx, %edx
        movl    $0x600e7, %eax          # XCR0: SSE, AVX, AVX-512 and the tiles
        xsetbv
        movl    $0x90000, %esp
        movl    $0x100000, %eax
        call    *%rax
        ud2                             # with no handlers, a triple fault ends the simulation

        .align  8
table:  .quad   0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00af9b000000ffff
descriptor:
        .word   31
        .long   0xf0000 + table

        .org    0xfff0
        .code16
        ljmp    $0xf000, $start
        .org    0x10000
